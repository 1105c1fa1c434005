"""The settings of `sources: [{mcp: …}]`."""

from __future__ import annotations

from gateway.policy.fields import Section


class McpSource(Section):
    pass
