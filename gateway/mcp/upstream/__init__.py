"""MCP servers as sources of tools."""

from gateway.mcp.upstream.sources import Upstreams
from gateway.mcp.upstream.transport import Proxying

__all__ = ["Proxying", "Upstreams"]
