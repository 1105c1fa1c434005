"""The MCP proxy: a server whose every call goes through the pipeline."""
