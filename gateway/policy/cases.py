"""The format of a policy's `tests`."""

from __future__ import annotations

from gateway.policy.fields import Section


class Case(Section):
    pass
