"""Clients for MCP servers, which a policy uses as sources of tools."""

from gateway.mcp.upstream.sources import Proxying, Upstreams

__all__ = ["Proxying", "Upstreams"]
