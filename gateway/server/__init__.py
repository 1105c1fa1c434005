"""`gateway serve`: the HTTP API, MCP and the web inbox, for whoever holds a token."""
