"""Compiles every expression in a policy, each against the variables that it may read."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC
from decimal import Decimal
from zoneinfo import ZoneInfo

from gateway.base.text import shorten, suggest
from gateway.policy import memory
from gateway.policy.cel.analysis import ExpressionFault
from gateway.policy.cel.compiler import Compiler, Expression, Reads
from gateway.policy.compiled import Memo, Meter, Rule
from gateway.policy.document import Place
from gateway.policy.draft import Draft
from gateway.policy.library import RuleFunction
from gateway.policy.variables import SESSION_VARIABLE
from gateway.tooling.shape import ANY, NUMBERS, Shape

_DEFAULT_REASONS = {
    "deny": "The policy refuses calls where {}.",
    "require": "The policy requires that {}.",
    "ask": "The policy asks for approval where {}.",
    "withhold": "The policy withholds results where {}.",
    "allow": "The policy allows calls where {}.",
}


class Expressions:
    def __init__(
        self,
        draft: Draft,
        functions: Sequence[RuleFunction],
        shapes: Mapping[str, Shape],
        aliases: Mapping[str, str],
    ) -> None:
        self._draft, self._shapes = draft, shapes
        self._all_arguments = frozenset(name for shape in shapes.values() for name in shape.fields)
        suppliers = memory.suppliers_of(draft.entries, aliases)
        self.compiler = Compiler([*functions, *memory.memory_functions(suppliers)])
        self.counted: dict[str, frozenset[str]] = {}
        self.follows_data = False
        session = {
            "id": {"type": "string"},
            "principal": {"enum": [*draft.principals, None]},
            "scopes": {"type": "array", "items": {"type": "string", "enum": sorted(draft.scopes)}},
            "user": {"type": "string"},
            "tenant": {"type": "string"},
            "tainted": {"type": "boolean"},
        }
        self.ambient = {
            "context": Shape.typed("object"),
            "session": Shape.of({"properties": session}),
            "now": Shape.typed("timestamp"),
        }

    def rules(self, name: str, variables: Mapping[str, Shape]) -> tuple[Rule, ...]:
        entry = self._draft.file.tools[name]
        rules: dict[str, Rule] = {}
        for owner, stated in (
            (("defaults",), self._draft.file.defaults.rules),
            (("tools", name), entry.rules),
        ):
            for index, rule in enumerate(stated):
                place, kind = (*owner, "rules", index, rule.kind), rule.kind
                if kind == "allow" and entry.effect != "irreversible":
                    self._draft.problem(
                        place,
                        f"`allow` would restrict nothing: `{name}` is a {entry.effect}, which "
                        "runs unless a rule objects.",
                        "Use `require`.",
                    )
                text = getattr(rule, kind)
                seen = {**variables, "result": ANY} if kind == "withhold" else variables
                expression = self.compile(text, place, seen, condition=True, tool=name)
                one_line = " ".join(filter(None, map(str.strip, text.split("\n"))))
                rule_id = rule.id or f"{kind}: {one_line}"
                if rule_id in rules and (rule.id or rules[rule_id].expression.text != text):
                    fix = "Give each its own `id`."
                    self._draft.problem(place, f"Two rules have the id `{rule_id}`.", fix)
                reason = (rule.reason or _DEFAULT_REASONS[kind].format(one_line)).strip()
                rules[rule_id] = Rule(rule_id, kind, expression, reason)
        return tuple(rules[rule_id] for rule_id in sorted(rules))

    def memos(self, name: str, variables: Mapping[str, Shape]) -> tuple[Memo, ...]:
        memos = []
        for index, stated in enumerate(self._draft.entries[name].remember):
            place = (*self._draft.place(name, "remember"), index)
            key = stated.key and self.compile(stated.key, (*place, "key"), variables)
            value = self.compile(stated.value, (*place, "value"), variables)
            memos.append(Memo(stated.fact, key or None, value, stated.once, stated.max_age))
        return tuple(memos)

    def meters(self, name: str, variables: dict[str, Shape]) -> tuple[Meter, ...]:
        meters = []
        for budget, spend in sorted(self._draft.entries[name].spend.items()):
            place = (*self._draft.place(name, "spend"), budget)
            if budget not in self._draft.file.budgets:
                fix = (
                    suggest(budget, self._draft.file.budgets) if self._draft.file.budgets else None
                )
                self._draft.problem(
                    place, f"There is no budget `{budget}`.", fix or "Add `budgets:`."
                )
                continue
            amount = self._number(spend.amount, place, variables)
            actual = None
            if spend.actual is not None:
                actual = self.compile(spend.actual, place, variables | {"result": ANY})
            meters.append(self.meter(budget, variables, amount, actual))
        return tuple(meters)

    def meter(
        self,
        name: str,
        variables: Mapping[str, Shape],
        amount: Decimal | Expression,
        actual: Expression | None,
    ) -> Meter:
        budget, place = self._draft.file.budgets[name], ("budgets", name)
        return Meter(
            budget=name,
            limit=self._number(budget.limit, (*place, "limit"), variables),
            per=budget.per,
            zone=ZoneInfo(budget.timezone) if budget.timezone else UTC,
            by=None if budget.by is None else self.compile(budget.by, (*place, "by"), variables),
            amount=amount,
            actual=actual,
        )

    def compile(
        self,
        text: str,
        place: Place,
        variables: Mapping[str, Shape],
        *,
        condition: bool = False,
        tool: str | None = None,
    ) -> Expression:
        shared = place[0] == "defaults"
        testable = self._all_arguments if shared else frozenset()
        try:
            if variable := SESSION_VARIABLE.search(text):
                raise ExpressionFault(
                    f"`{variable[0]}` is not replaced in an expression.",
                    f'Join the parts, as in "data/" + {variable[1]}.',
                )
            expression = self.compiler.compile(
                text, variables, condition=condition, testable=testable
            )
            self._note_memory_use(expression)
            return expression
        except ExpressionFault as fault:
            where = f"In `{shorten(' '.join(text.split()), 80)}`"
            fix = fault.fix
            if shared and tool and "no argument" in fault.message:
                where += f", for `{tool}`"
                fix = f"{fix} If only some tools have it, test has(args.NAME) first."
            self._draft.problem(place, f"{where}: {fault.message}", fix)
            return self.compiler.compile("dyn(0)", {})  # a placeholder; the policy won't load

    def _number(
        self, quantity: Decimal | str, place: Place, variables: Mapping[str, Shape]
    ) -> Decimal | Expression:
        if isinstance(quantity, Decimal):
            return quantity
        expression = self.compile(quantity, place, variables)
        if expression.shape.types is not None and not expression.shape.types & NUMBERS:
            message = f"`{quantity}` is {expression.shape.describe()}, not a number."
            self._draft.problem(place, message, "Convert it with double(x).")
        return expression

    def _note_memory_use(self, expression: Expression) -> None:
        self.follows_data |= _reads_taint(expression)
        for name, literals in expression.host_calls:
            if name not in memory.NAMES:
                continue
            if fault := memory.call_fault(name, literals, self._draft.entries, self._shapes):
                raise ExpressionFault(*fault)
            self.follows_data |= name == "trusted"
            if name == "history":
                earlier = self.counted.get(literals[0], frozenset())
                self.counted[literals[0]] = earlier.union(literals[1:2])


def combined_reads(expressions: Iterable[Expression]) -> Reads:
    reads: dict[str, frozenset[str] | None] = {}
    for expression in expressions:
        for name, fields in expression.reads.items():
            known = reads.get(name, frozenset())
            reads[name] = None if known is None or fields is None else known | fields
    return reads


def recalls(expression: Expression) -> bool:
    """Return whether the expression reads the session's memory."""
    return _reads_taint(expression) or any(
        name in memory.NAMES for name, _ in expression.host_calls
    )


def _reads_taint(expression: Expression) -> bool:
    fields = expression.reads.get("session", ())
    return fields is None or "tainted" in fields
