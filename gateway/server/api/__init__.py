"""The HTTP API. Each operation is declared once, and is served and documented from that."""
