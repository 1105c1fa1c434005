"""Checks a policy against its tools and builds the form that decisions use."""

from __future__ import annotations

import hashlib
import inspect
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC
from decimal import Decimal
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

from gateway.base.errors import PolicyError, Problem
from gateway.base.jsonvalue import canonical
from gateway.base.masking import Masker
from gateway.base.running import WithDict
from gateway.base.text import nearest, shorten, suggest
from gateway.policy import granting, memory, model, schemas
from gateway.policy.arguments import ArgumentChecker
from gateway.policy.cel.analysis import ExpressionFault
from gateway.policy.cel.compiler import Compiler, Expression, Reads
from gateway.policy.compiled import Memo, Meter, Policy, Rule, ToolPolicy
from gateway.policy.document import Document, Place
from gateway.policy.library import RuleFunction, library
from gateway.sandbox.grants import Grants
from gateway.tooling.shape import ANY, NUMBERS, Shape
from gateway.tooling.tool import Tool

_TEXT = {"type": "string"}
_SESSION_FIELDS = {
    "id": _TEXT,
    "tainted": {"type": "boolean"},
}
_DEFAULT_REASONS = {
    "deny": "The policy refuses calls where {}.",
    "require": "The policy requires that {}.",
    "ask": "The policy asks for approval where {}.",
    "withhold": "The policy withholds results where {}.",
    "allow": "The policy allows calls where {}.",
}


def build_policy(
    document: Document,
    file: model.PolicyFile,
    tools: Mapping[str, Tool],
    functions: Sequence[RuleFunction],
    protected: granting.Protected,
    secrets: Iterable[str] = (),
) -> Policy:
    """Raises PolicyError with every problem found."""
    own_names = {function.name for function in functions}
    if taken := own_names & memory.NAMES:
        message = f"`{min(taken)}` in `functions` has the name of a built-in function."
        raise PolicyError(Problem(message, suggestion="Rename it."))
    shipped = [one for one in library(document.folder, Path.cwd()) if one.name not in own_names]
    return _Builder(document, file, tools, [*shipped, *functions], protected, secrets).build()


class _Builder:
    def __init__(
        self,
        document: Document,
        file: model.PolicyFile,
        tools: Mapping[str, Tool],
        functions: Sequence[RuleFunction],
        protected: granting.Protected,
        secrets: Iterable[str],
    ) -> None:
        self._document, self._file, self._tools = document, file, tools
        self._protected = protected
        self._problems: dict[Problem, None] = {}
        self._warnings: dict[str, None] = {}
        self._principals = {name: frozenset(p.scopes) for name, p in file.principals.items()}
        self._held_scopes = frozenset[str]().union(*self._principals.values())
        self._entries = {name: _with_defaults(e, file.defaults) for name, e in file.tools.items()}
        self._absent_tools: dict[str, str] = {}
        notify = file.approval.notify
        # Many services take a webhook's path as its password.
        hook = "".join(notify.webhook.split("/", 3)[3:]) if notify and notify.webhook else ""
        self._secrets = {*secrets, hook if len(hook) >= 12 else ""} | {
            secret
            for entry in self._entries.values()
            if entry.sandbox
            for secret in granting.granted_secrets(entry.sandbox)
        }
        self._aliases = _aliases(file.tools)
        suppliers = memory.suppliers_of(self._entries, self._aliases)
        self._compiler = Compiler([*functions, *memory.memory_functions(suppliers)])
        self._shapes = {
            name: Shape.of(tools[name].schema)
            for name in file.tools.keys() & tools
            if isinstance(tools[name].schema.get("properties", {}), dict)
        }
        self._counted: dict[str, frozenset[str]] = {}
        self._follows_data = False
        self._masker = Masker(self._secrets, frozenset(file.redact))
        self._all_arguments = frozenset(
            name
            for tool in tools.values()
            if isinstance(properties := tool.schema.get("properties"), dict)
            for name in properties
        )
        principal = {"enum": [*self._principals, None]}
        scopes = {"type": "array", "items": {"type": "string", "enum": sorted(self._held_scopes)}}
        session = Shape.of(
            {"properties": _SESSION_FIELDS | {"principal": principal, "scopes": scopes}}
        )
        self._ambient = {
            "context": Shape.typed("object"),
            "session": session,
            "now": Shape.typed("timestamp"),
        }

    def build(self) -> Policy:
        built = (self._tool(name, alias) for name, alias in self._aliases.items())
        tools = {tool.name: tool for tool in built if tool}
        spent = {name for entry in self._entries.values() for name in entry.spend}
        model_meters = []
        for name, budget in self._file.budgets.items():
            if name == "model_usd" or budget.meters == "model":
                model_meters.append(self._meter(name, self._ambient, Decimal(0), None))
            elif name not in spent:
                self._meter(name, self._ambient | {"args": _OPEN}, Decimal(0), None)
                fix = "Name it in a tool's `spend`, or add `meters: model`."
                self._warn(("budgets", name), f"Nothing draws on the budget `{name}`.", fix)
        if self._problems:
            raise PolicyError(*self._problems)
        return Policy(
            name=self._file.name,
            digest=hashlib.sha256(self._document.text.encode()).hexdigest(),
            document=self._document,
            file=self._file,
            principals=self._principals,
            tools=tools,
            by_any_name={tool.alias: tool for tool in tools.values()} | tools,
            counted=self._counted,
            follows_data=self._follows_data,
            model_meters=tuple(model_meters),
            compiler=self._compiler,
            masker=self._masker,
            warnings=tuple(self._warnings),
            absent=self._absent_tools,
        )

    def _tool(self, name: str, alias: str) -> ToolPolicy | None:
        entry, tool = self._entries[name], self._tools.get(name)
        shape = self._shapes.get(name, _OPEN)
        checker = self._checker(tool, shape) if tool else self._absent(name)
        variables = self._ambient | {"args": shape if checker else _OPEN}
        self._check_scopes(name)
        stated = self._rules(name, variables)
        rules = tuple(rule for rule in stated if rule.kind != "withhold")
        withholds = tuple(rule for rule in stated if rule.kind == "withhold")
        remember = self._memos(name, variables | {"result": ANY})
        meters = self._meters(name, variables)
        failed = entry.failed and self._compile(
            entry.failed, self._place(name, "failed"), variables | {"result": ANY}, condition=True
        )
        bind = {
            argument: self._compile(text, (*self._place(name, "bind"), argument), self._ambient)
            for argument, text in entry.bind.items()
        }
        if tool is None or checker is None:
            return None
        grants = self._grants(tool)
        secret_names = self._secret_names(tool)
        spending = [part for meter in meters for part in (meter.limit, meter.by, meter.amount)]
        before = [*(rule.expression for rule in rules), *spending]
        after = [failed, *(rule.expression for rule in withholds), *(m.actual for m in meters)]
        after += [part for memo in remember for part in (memo.key, memo.value)]
        return ToolPolicy(
            name=name,
            alias=alias,
            tool=tool,
            entry=entry,
            effect=entry.effect,
            scopes=frozenset(entry.scopes),
            arguments=checker,
            offered_schema=schemas.offered(tool.schema, entry.schema_ or {}, entry.bind),
            bind=bind,
            rules=rules,
            meters=meters,
            failed=failed or None,
            withholds=withholds,
            remember=remember,
            trusted=entry.returns == "trusted",
            reads=combined_reads(before),
            reads_afterwards=combined_reads(after),
            recalls=any(map(_recalls, [*before, *bind.values()])),
            grants=grants,
            confinement=tool.confinement
            or hashlib.sha256(canonical(entry.sandbox and entry.sandbox.model_dump())).hexdigest()[
                :16
            ],
            approval_timeout=(entry.approval or self._file.approval).timeout,
            masker=Masker(self._secrets, secret_names) if secret_names else self._masker,
        )

    def _absent(self, name: str) -> ArgumentChecker | None:
        """One policy may serve agents with different tools, so only a likely slip is an error."""
        message = f"No tool named `{name}` was given."
        if near := nearest(name, self._tools.keys() - self._file.tools.keys()):
            self._problem(("tools", name), message, f"Did you mean `{near}`?")
        else:
            fix = "Calls to it are denied until it is in Gateway(tools=[…]) or under `sources`."
            self._absent_tools[name] = str(self._document.problem(("tools", name), message, fix))
        return None

    def _checker(self, tool: Tool, shape: Shape) -> ArgumentChecker | None:
        entry, place = self._entries[tool.name], ("tools", tool.name)
        overlay_place = self._place(tool.name, "schema_")
        depth = self._file.limits.argument_depth
        try:
            checker = ArgumentChecker(
                tool, entry.schema_, entry.bind, self._secret_names(tool), depth
            )
        except schemas.BadSchema as error:
            own = not entry.schema_ or not _is_valid_schema(tool.schema)
            message = f"The {'' if own else 'added '}schema of `{tool.name}` is faulty: {error}."
            fix = "Correct it. A `$ref` may point only inside the schema."
            self._problem(place if own else overlay_place, message, fix)
            return None
        if shape.types is not None and "object" not in shape.types:
            self._problem(place, f"The schema of `{tool.name}` is not for an object.", None)
        for fault in schemas.overlay_faults(entry.schema_, shape, overlay_place):
            self._problem(*fault)
        for argument in entry.bind.keys() - shape.fields.keys():
            self._problem(
                (*self._place(tool.name, "bind"), argument),
                f"`{tool.name}` has no argument `{argument}`.",
                suggest(argument, shape.fields),
            )
        # A name that is not an argument's may be a field of the result, unless it is a near miss.
        for field in set(self._file.tools[tool.name].redact) - shape.fields.keys():
            near = nearest(field, shape.fields.keys() - set(entry.redact))
            if near and abs(len(near) - len(field)) <= 1:
                fix = f"Did you mean `{near}`? If not, list it under the top-level `redact`."
                self._problem((*place, "redact"), f"There is no argument `{field}`.", fix)
        if fault_text := _handler_fault(tool, shape):
            fix = "A handler takes the arguments as keywords, as in handler(**args)."
            self._problem(place, f"The handler of `{tool.name}` {fault_text}.", fix)
        return checker

    def _secret_names(self, tool: Tool) -> frozenset[str]:
        return _secret_fields(tool.schema).union(self._entries[tool.name].redact, self._file.redact)

    def _check_scopes(self, name: str) -> None:
        for scope in set(self._entries[name].scopes) - self._held_scopes:
            own = scope in self._file.tools[name].scopes
            near = nearest(scope, self._held_scopes)
            self._problem(
                ("tools", name, "scopes") if own else ("defaults", "scopes"),
                f"No principal holds the scope `{scope}`.",
                f"Did you mean `{near}`?" if near else "Give it to one under `principals`.",
            )

    def _rules(self, name: str, variables: Mapping[str, Shape]) -> tuple[Rule, ...]:
        entry = self._file.tools[name]
        rules: dict[str, Rule] = {}
        for owner, stated in (
            (("defaults",), self._file.defaults.rules),
            (("tools", name), entry.rules),
        ):
            for index, rule in enumerate(stated):
                place, kind = (*owner, "rules", index, rule.kind), rule.kind
                if kind == "allow" and entry.effect != "irreversible":
                    self._problem(
                        place,
                        f"`allow` would restrict nothing: `{name}` is a {entry.effect}, which "
                        "runs unless a rule objects.",
                        "Use `require`.",
                    )
                text = getattr(rule, kind)
                seen = {**variables, "result": ANY} if kind == "withhold" else variables
                expression = self._compile(text, place, seen, condition=True, tool=name)
                one_line = re.sub(r"\s*\n\s*", " ", text.strip())
                rule_id = rule.id or f"{kind}: {one_line}"
                if rule_id in rules and (rule.id or rules[rule_id].expression.text != text):
                    fix = "Give each its own `id`."
                    self._problem(place, f"Two rules have the id `{rule_id}`.", fix)
                reason = (rule.reason or _DEFAULT_REASONS[kind].format(one_line)).strip()
                rules[rule_id] = Rule(rule_id, kind, expression, reason)
        return tuple(rules[rule_id] for rule_id in sorted(rules))

    def _memos(self, name: str, variables: Mapping[str, Shape]) -> tuple[Memo, ...]:
        memos = []
        for index, stated in enumerate(self._entries[name].remember):
            place = (*self._place(name, "remember"), index)
            key = stated.key and self._compile(stated.key, (*place, "key"), variables)
            value = self._compile(stated.value, (*place, "value"), variables)
            memos.append(Memo(stated.fact, key or None, value, stated.once, stated.max_age))
        return tuple(memos)

    def _meters(self, name: str, variables: dict[str, Shape]) -> tuple[Meter, ...]:
        meters = []
        for budget, spend in sorted(self._entries[name].spend.items()):
            place = (*self._place(name, "spend"), budget)
            if budget not in self._file.budgets:
                fix = suggest(budget, self._file.budgets) if self._file.budgets else None
                self._problem(place, f"There is no budget `{budget}`.", fix or "Add `budgets:`.")
                continue
            amount = self._number(spend.amount, place, variables)
            actual = None
            if spend.actual is not None:
                actual = self._compile(spend.actual, place, variables | {"result": ANY})
            meters.append(self._meter(budget, variables, amount, actual))
        return tuple(meters)

    def _meter(
        self,
        name: str,
        variables: Mapping[str, Shape],
        amount: Decimal | Expression,
        actual: Expression | None,
    ) -> Meter:
        budget, place = self._file.budgets[name], ("budgets", name)
        return Meter(
            budget=name,
            limit=self._number(budget.limit, (*place, "limit"), variables),
            per=budget.per,
            zone=ZoneInfo(budget.timezone) if budget.timezone else UTC,
            by=None if budget.by is None else self._compile(budget.by, (*place, "by"), variables),
            amount=amount,
            actual=actual,
        )

    def _grants(self, tool: Tool) -> Grants | None:
        name = tool.name
        entry, place = self._entries[name], self._place(name, "sandbox")
        if entry.sandbox is None:
            return None
        if tool.runner:
            if "sandbox" in self._file.tools[name].model_fields_set:
                message = (
                    f"`{name}` is not run by the gateway, so `sandbox` can't be enforced here."
                )
                self._problem(place, message, "Remove it. An MCP server's grants go on its source.")
            return None
        if tool.host_only:
            message = f"`{name}` can't run in the sandbox: {tool.host_only}."
            self._problem(place, message, "Give it `sandbox: none` to run it unconfined.")
            return None
        folder = self._document.folder
        for key, *fault in granting.grant_faults(
            entry.sandbox, entry.effect, folder, self._protected
        ):
            self._problem((*place, key), f"`{name}`: {fault[0]}", fault[1])
        for variable, value in entry.sandbox.env.items():
            if value is None and variable not in os.environ:
                self._warn((*place, "env"), f"{variable} is granted, but is not set.", None)
        return granting.grants_for(entry.sandbox, folder)

    def _number(
        self, quantity: Decimal | str, place: Place, variables: Mapping[str, Shape]
    ) -> Decimal | Expression:
        if isinstance(quantity, Decimal):
            return quantity
        expression = self._compile(quantity, place, variables)
        if expression.shape.types is not None and not expression.shape.types & NUMBERS:
            message = f"`{quantity}` is {expression.shape.describe()}, not a number."
            self._problem(place, message, "Convert it with double(x).")
        return expression

    def _compile(
        self,
        text: str,
        place: Place,
        variables: Mapping[str, Shape],
        *,
        condition: bool = False,
        tool: str | None = None,
    ) -> Expression:
        shared = place[0] == "defaults"
        maybe = self._all_arguments if shared else frozenset()
        try:
            expression = self._compiler.compile(text, variables, condition=condition, maybe=maybe)
            self._note_memory_use(expression)
            return expression
        except ExpressionFault as fault:
            where = f"In `{shorten(' '.join(text.split()), 80)}`"
            fix = fault.fix
            if shared and tool and "no argument" in fault.message:
                where += f", for `{tool}`"
                fix = f"{fix} If only some tools have it, test has(args.NAME) first."
            self._problem(place, f"{where}: {fault.message}", fix)
            return self._compiler.compile("dyn(0)", {})  # never runs: the policy won't load

    def _note_memory_use(self, expression: Expression) -> None:
        self._follows_data |= _reads_taint(expression)
        for name, literals in expression.host_calls:
            if name not in memory.NAMES:
                continue
            if fault := memory.call_fault(name, literals, self._entries, self._shapes):
                raise ExpressionFault(*fault)
            self._follows_data |= name == "trusted"
            if name == "history":
                earlier = self._counted.get(literals[0], frozenset())
                self._counted[literals[0]] = earlier.union(literals[1:2])

    def _place(self, name: str, field: str) -> Place:
        """Where the value in force was written."""
        inherited = field not in self._file.tools[name].model_fields_set
        from_defaults = inherited and field in self._file.defaults.model_fields_set
        return (*(("defaults",) if from_defaults else ("tools", name)), field.rstrip("_"))

    def _problem(self, place: Place, message: str, fix: str | None) -> None:
        self._problems[self._document.problem(place, message, fix)] = None

    def _warn(self, place: Place, message: str, fix: str | None) -> None:
        self._warnings[str(self._document.problem(place, message, fix))] = None


_OPEN = Shape.of({"type": "object", "additionalProperties": True})


def combined_reads(expressions: Iterable[object]) -> Reads:
    reads: dict[str, frozenset[str] | None] = {}
    for expression in expressions:
        if isinstance(expression, Expression):
            for name, fields in expression.reads.items():
                known = reads.get(name, frozenset())
                reads[name] = None if known is None or fields is None else known | fields
    return reads


def _reads_taint(expression: Expression) -> bool:
    fields = expression.reads.get("session", ())
    return fields is None or "tainted" in fields


def _recalls(part: object) -> bool:
    return isinstance(part, Expression) and (
        _reads_taint(part) or any(name in memory.NAMES for name, _ in part.host_calls)
    )


def _with_defaults(entry: model.ToolEntry, defaults: model.Defaults) -> model.ToolEntry:
    inherited = defaults.model_fields_set - entry.model_fields_set
    update = {field: getattr(defaults, field) for field in inherited}
    added = {"scopes": defaults.scopes + entry.scopes, "redact": defaults.redact + entry.redact}
    return entry.model_copy(update=update | added)


def _aliases(names: Iterable[str]) -> dict[str, str]:
    """A distinct name for each tool that every provider accepts."""
    plain = {name: re.sub(r"[^a-zA-Z0-9_-]", "_", name) for name in names}
    uses: dict[str, int] = {}
    for alias in plain.values():
        uses[alias] = uses.get(alias, 0) + 1
    return {
        name: alias
        if len(alias) <= 64 and (alias == name or (uses[alias] == 1 and alias.strip("_")))
        else f"{alias[:55]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"
        for name, alias in plain.items()
    }


def _is_valid_schema(schema: Any) -> bool:
    try:
        schemas.validator_for(schema)
    except schemas.BadSchema:
        return False
    return True


def _handler_fault(tool: Tool, shape: Shape) -> str | None:
    """Found now, because at run time a TypeError would leave the outcome `unknown`."""
    if tool.signature or tool.runner or isinstance(tool.handler, WithDict):
        return None
    try:
        inspect.signature(tool.handler).bind(**dict.fromkeys(shape.fields))
    except TypeError as error:
        return f"does not fit its schema ({error})"
    except ValueError:
        pass  # a built-in with no signature to read
    return None


def _secret_fields(schema: Any) -> frozenset[str]:
    """The names of fields that are a SecretStr, or hold one, at any depth."""
    if isinstance(schema, list):
        return frozenset[str]().union(*map(_secret_fields, schema))
    if not isinstance(schema, dict):
        return frozenset()
    fields = schema.get("properties")
    named = {
        name
        for name, field in (fields.items() if isinstance(fields, dict) else ())
        if b'"format":"password"' in canonical(field)
    }
    return frozenset(named) | _secret_fields(list(schema.values()))
