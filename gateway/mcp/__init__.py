"""The Model Context Protocol: clients for upstream servers, and the proxy that guards them."""
