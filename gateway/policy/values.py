"""The variables that a call's expressions are evaluated on."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from gateway.base.jsonvalue import BadJson, checked_copy, parse
from gateway.core.identity import Identity
from gateway.policy.cel.compiler import Expression, Reads, RuleError
from gateway.policy.compiled import Policy
from gateway.policy.memory import Memory
from gateway.tooling.shape import ANY, Shape

if TYPE_CHECKING:
    from cel_expr_python.cel import Activation

_UNCHANGED_TYPES = frozenset({str, int, float, bool})  # not null, and with no null inside


class Values:
    """The variables for one evaluation, and what its functions report back.

    CEL converts every member of a map that it is given, so it gets only the fields in `reads`.
    """

    __slots__ = (
        "_activation",
        "_reads",
        "_result",
        "_result_error",
        "args",
        "context",
        "counts_unknowns",
        "evaluated",
        "memory",
        "met_unknowns",
        "note",
        "policy",
        "served",
        "shape",
        "who",
    )

    def __init__(
        self,
        policy: Policy,
        who: Identity,
        memory: Memory,
        reads: Reads,
        args: Any = None,
        result: Any = None,
        shape: Shape = ANY,
    ) -> None:
        self.policy, self.who, self.memory = policy, who, memory
        self.args, self.context = args, who.context
        self._reads, self._result, self.shape = reads, result, shape
        self._activation: Activation | None = None
        self._result_error = ""
        self.evaluated: Mapping[Expression, Any] = {}
        self.served = False  # whether an MCP server runs the tool
        self.note = ""  # a limit that a function hit, to be added to the rules' reasons
        self.met_unknowns = False  # whether `history` found calls with status `unknown`
        self.counts_unknowns = False  # whether `history` counts those calls as successes

    def activation(self, reads: Collection[str] = ()) -> Activation:
        """Return the variables for CEL. An unusable result fails only expressions that read it."""
        if self._activation is None:
            variables = {}
            for name, fields in self._reads.items():
                variables[name] = (
                    self._args(fields) if name == "args" else self._value(name, fields)
                )
            self._activation = self.policy.compiler.activate(variables)
        if self._result_error and "result" in reads:
            raise RuleError(self._result_error)
        return self._activation

    def _args(self, fields: frozenset[str] | None) -> Any:
        args = _only(self.args, fields)
        if type(args) is dict and _UNCHANGED_TYPES.issuperset(map(type, args.values())):
            return args
        return _without_nulls(args, self.shape)

    def _value(self, name: str, fields: frozenset[str] | None) -> Any:
        if name == "now":
            return datetime.fromtimestamp(self.memory.now(), UTC)
        if name == "result":
            try:
                return checked_copy(_only(parsed_result(self._result), fields), 2**40)
            except BadJson as error:
                self._result_error = f"in the result, {error}"
                return None
        if name == "session":
            who = self.who
            session: dict[str, Any] = {"id": who.session, "principal": who.principal}
            session |= who.user_fields()  # a rule that reads one that was not given fails
            session["scopes"] = sorted(who.scopes_under(self.policy.principals))
            if fields is None or "tainted" in fields:
                session["tainted"] = self.memory.tainted()
            return session
        return {
            key: value for key, value in _only(self.context, fields).items() if value is not None
        }


def _without_nulls(value: Any, shape: Shape) -> Any:
    """Remove the declared fields that are null, so that a rule that reads such a field fails."""
    if not shape.nests:
        return value
    if type(value) is list:
        return [_without_nulls(item, shape.items) for item in value] if shape.items.nests else value
    if type(value) is not dict:
        return value
    return {
        name: _without_nulls(item, shape.field(name))
        for name, item in value.items()
        if item is not None or name not in shape.fields
    }


def parsed_result(result: Any) -> Any:
    """Parse a result that is a JSON object or array in text. Return any other result unchanged."""
    if isinstance(result, str) and result.lstrip()[:1] in ("{", "["):
        with contextlib.suppress(BadJson):
            return parse(result, 2**40)
    return result


def _only(value: Any, fields: frozenset[str] | None) -> Any:
    if fields is None or type(value) is not dict:
        return value
    return {name: value[name] for name in fields if name in value}
