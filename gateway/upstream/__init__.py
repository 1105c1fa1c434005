"""MCP servers as sources of tools."""

from gateway.upstream.link import Proxying
from gateway.upstream.sources import Upstreams

__all__ = ["Proxying", "Upstreams"]
