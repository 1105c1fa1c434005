"""Lets a test call a rule function directly."""

from types import SimpleNamespace
from unittest import mock

from gateway.policy.library.inputs import evaluating
from tests.core.values import ANN


def in_a_rule():
    """A context manager and decorator: as while a rule is evaluated for a tool of the host."""
    values = SimpleNamespace(who=ANN, served=False)
    return mock.patch.object(evaluating, "values", values, create=True)
