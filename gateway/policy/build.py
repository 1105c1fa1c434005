"""Checks a policy against its tools and builds the form that decisions use."""

from __future__ import annotations

import hashlib
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from pathlib import Path

from gateway.base import diagnostics
from gateway.base.errors import PolicyError, Problem
from gateway.base.jsonvalue import canonical
from gateway.base.masking import Masker
from gateway.base.text import nearest
from gateway.core.quorum import Quorum
from gateway.policy import definitions, memory, model, permissions, schemas
from gateway.policy.arguments import ArgumentChecker
from gateway.policy.cel.compiler import Expression
from gateway.policy.compiled import Policy, ToolPolicy
from gateway.policy.document import MAX_PROBLEMS, Document
from gateway.policy.draft import Draft
from gateway.policy.expressions import Expressions, combined_reads, recalls
from gateway.policy.library import RuleFunction, library
from gateway.sandbox.config import ancestors
from gateway.sandbox.permissions import SandboxPermissions
from gateway.tooling.shape import ANY, Shape
from gateway.tooling.tool import Tool

_OPEN = Shape.of({"type": "object", "additionalProperties": True})


def build_policy(
    document: Document,
    file: model.PolicyFile,
    tools: Mapping[str, Tool],
    functions: Sequence[RuleFunction],
    protected: permissions.Protected,
    secrets: Iterable[str] = (),
) -> Policy:
    """Compile a policy for these tools, or raise PolicyError with every problem found."""
    own_names = {function.name for function in functions}
    if taken := own_names & memory.NAMES:
        message = f"`{min(taken)}` in `functions` has the name of a built-in function."
        raise PolicyError(Problem(message, suggestion="Rename it."))
    return _Builder(Draft(document, file), tools, functions, protected, secrets).build()


class _Builder:
    def __init__(
        self,
        draft: Draft,
        tools: Mapping[str, Tool],
        functions: Sequence[RuleFunction],
        protected: permissions.Protected,
        secrets: Iterable[str],
    ) -> None:
        self._draft, self._tools, self._protected = draft, tools, protected
        self._absent_tools: dict[str, str] = {}
        self._unlisted = tools.keys() - draft.file.tools.keys()
        self._secrets = {*secrets, *_own_secrets(draft)}
        self._masker = Masker(self._secrets, frozenset(draft.file.redact))
        diagnostics.hide_secrets_of(self._masker)
        self._sandboxes = {
            name: permissions.permissions_for(entry.sandbox, draft.document.folder)
            for name, entry in draft.entries.items()
            if entry.sandbox
        }
        templates = (one for sandbox in self._sandboxes.values() for one in sandbox.templates)
        self._made_folders = {template.root for template in templates if template.writable}
        self._aliases = definitions.aliases(draft.entries)
        self._shapes = {
            name: Shape.of(tools[name].schema)
            for name in draft.entries.keys() & tools
            if definitions.is_valid_schema(tools[name].schema)
        }
        self._host_functions = {function.name for function in functions}
        built_in = [
            function
            for function in library(draft.document.folder, Path.cwd())
            if function.name not in self._host_functions
        ]
        self._expressions = Expressions(draft, [*built_in, *functions], self._shapes, self._aliases)

    def build(self) -> Policy:
        built = (self._tool(name, alias) for name, alias in self._aliases.items())
        tools = {tool.name: tool for tool in built if tool}
        spent = {name for entry in self._draft.entries.values() for name in entry.spend}
        model_meters = []
        for name, budget in self._draft.file.budgets.items():
            if name == "model_usd" or budget.meters == "model":
                model_meters.append(
                    self._expressions.meter(name, self._expressions.ambient, Decimal(0), None)
                )
            elif name not in spent:
                self._expressions.meter(
                    name, self._expressions.ambient | {"args": _OPEN}, Decimal(0), None
                )
                fix = "Name it in a tool's `spend`, or add `meters: model`."
                self._draft.warn(("budgets", name), f"Nothing draws on the budget `{name}`.", fix)
        if self._draft.problems:
            raise PolicyError(*self._draft.problems)
        named = {path for sandbox in self._sandboxes.values() for path in sandbox.named_paths}
        return Policy(
            name=self._draft.file.name,
            digest=hashlib.sha256(self._draft.document.text.encode()).hexdigest(),
            document=self._draft.document,
            file=self._draft.file,
            principals=self._draft.principals,
            tools=tools,
            by_any_name={tool.alias: tool for tool in tools.values()} | tools,
            counted=self._expressions.counted,
            fixed_paths=frozenset(step for path in named for step in ancestors(path)),
            follows_data=self._expressions.follows_data,
            model_meters=tuple(model_meters),
            compiler=self._expressions.compiler,
            masker=self._masker,
            warnings=tuple(self._draft.warnings),
            absent=self._absent_tools,
        )

    def _tool(self, name: str, alias: str) -> ToolPolicy | None:
        entry, tool = self._draft.entries[name], self._tools.get(name)
        shape = self._shapes.get(name, _OPEN)
        checker = definitions.checker_for(self._draft, tool, shape) if tool else self._absent(name)
        variables = self._expressions.ambient | {"args": shape if checker else _OPEN}
        self._check_scopes(name)
        stated = self._expressions.rules(name, variables)
        rules = tuple(rule for rule in stated if rule.kind != "withhold")
        withholds = tuple(rule for rule in stated if rule.kind == "withhold")
        remember = self._expressions.memos(name, variables | {"result": ANY})
        meters = self._expressions.meters(name, variables)
        failed = entry.failed and self._expressions.compile(
            entry.failed,
            self._draft.place(name, "failed"),
            variables | {"result": ANY},
            condition=True,
        )
        bind = {
            argument: self._expressions.compile(
                text, (*self._draft.place(name, "bind"), argument), self._expressions.ambient
            )
            for argument, text in entry.bind.items()
        }
        quorum = self._quorum(name, asks=any(rule.kind == "ask" for rule in rules))
        if tool is None or checker is None:
            return None
        grants = self._permissions(tool)
        if entry.timeout == math.inf and (grants is not None or tool.runner is not None):
            self._draft.problem(
                self._draft.place(name, "timeout"),
                f"`{name}` runs in another process, so it needs a deadline.",
                "Give a duration. `timeout: none` is only for a Python tool with `sandbox: none`.",
            )
        secret_names = definitions.secret_names(self._draft, tool)
        spending = [part for meter in meters for part in (meter.limit, meter.by, meter.amount)]
        remembered = [part for memo in remember for part in (memo.key, memo.value)]
        before = _expressions_in(*(rule.expression for rule in rules), *spending)
        after = _expressions_in(
            failed, *(r.expression for r in withholds), *(m.actual for m in meters), *remembered
        )
        every = [*before, *after, *bind.values()]
        called = {function for one in every for function, _ in one.host_calls}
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
            batch=self._expressions.compiler.batch(before),
            failed=failed or None,
            withholds=withholds,
            remember=remember,
            trusted=entry.returns == "trusted",
            reads=combined_reads(before),
            reads_afterwards=combined_reads(after),
            recalls=any(map(recalls, [*before, *bind.values()])),
            calls_host=not called.isdisjoint(self._host_functions),
            in_order=entry.effect != "read"
            or memory.reads_own_updates(name, [memo.fact for memo in remember], every),
            grants=grants,
            confinement=tool.confinement or _confinement(entry),
            approval_timeout=self._draft.file.approval_for(name).timeout,
            quorum=quorum,
            masker=Masker(self._secrets, secret_names) if secret_names else self._masker,
        )

    def _quorum(self, name: str, *, asks: bool) -> Quorum:
        draft, entry = self._draft, self._draft.file.tools[name]
        approval = draft.file.approval_for(name)
        quorum = Quorum(tuple(approval.approvers), approval.required, approval.user)
        own = entry.approval and entry.approval.model_fields_set - {"timeout"}
        place = draft.place(name, "approval") if draft.entries[name].approval else ("approval",)
        if quorum.user_rule == "only" and quorum.required > 1:
            message = f"`{name}` needs {quorum.required} approvals, and only its user may answer."
            draft.problem(place, message, "Set `required: 1`, or change `user`.")
        elif 0 < len(quorum.approvers) < quorum.required:
            draft.problem(
                place,
                f"`{name}` needs {quorum.required} approvals, and only "
                f"{', '.join(quorum.approvers)} may answer.",
                "List more `approvers`, or lower `required`.",
            )
        elif own and quorum.needs_names and not asks and entry.effect != "irreversible":
            draft.warn(
                ("tools", name, "approval"),
                f"`{name}` runs without approval: `approval` says who answers, not when to ask.",
                "Add a rule such as `ask: true`.",
            )
        return quorum

    def _absent(self, name: str) -> ArgumentChecker | None:
        """Record a listed tool that was not given.

        One policy may serve agents with different tools, so only a likely misspelling is an error.
        """
        message = f"No tool named `{name}` was given."
        # Searches are limited, because each reads every name. An absent tool is denied anyway.
        searched = self._unlisted if len(self._absent_tools) < MAX_PROBLEMS else ()
        if near := nearest(name, searched):
            self._draft.problem(("tools", name), message, f"Did you mean `{near}`?")
        else:
            fix = (
                "Calls to it are denied until it is in Gateway(tools=[…]), or the policy names its "
                "file, as in `sources: [{python: tools.py}]`."
            )
            self._absent_tools[name] = str(
                self._draft.document.problem(("tools", name), message, fix)
            )
        return None

    def _check_scopes(self, name: str) -> None:
        for scope in set(self._draft.entries[name].scopes) - self._draft.scopes:
            own = scope in self._draft.file.tools[name].scopes
            near = nearest(scope, self._draft.scopes)
            self._draft.problem(
                ("tools", name, "scopes") if own else ("defaults", "scopes"),
                f"No principal holds the scope `{scope}`.",
                f"Did you mean `{near}`?" if near else "Give it to one under `principals`.",
            )

    def _permissions(self, tool: Tool) -> SandboxPermissions | None:
        name = tool.name
        entry, place = self._draft.entries[name], self._draft.place(name, "sandbox")
        if entry.sandbox is None:
            if getattr(tool.handler, "__module__", None) == "gateway.builtin.command":
                message = f"With `sandbox: none`, nothing would end `{name}` at its deadline."
                fix = "To run it unconfined, give it `sandbox: {confine: false}`."
                self._draft.problem(place, message, fix)
            return None
        if tool.runner:
            if "sandbox" in self._draft.file.tools[name].model_fields_set:
                message = (
                    f"`{name}` is not run by the gateway, so `sandbox` can't be enforced here."
                )
                self._draft.problem(
                    place, message, "Remove it. An MCP server's grants go on its source."
                )
            return None
        if tool.host_only:
            message = f"`{name}` can't run in the sandbox: {tool.host_only}."
            self._draft.problem(place, message, "Give it `sandbox: none` to run it unconfined.")
            return None
        folder = self._draft.document.folder
        for key, *fault in permissions.permission_problems(
            entry.sandbox, entry.effect, folder, self._protected, self._made_folders
        ):
            self._draft.problem((*place, key), f"`{name}`: {fault[0]}", fault[1])
        for variable, value in entry.sandbox.env.items():
            if value is None and variable not in os.environ:
                self._draft.warn((*place, "env"), f"{variable} is granted, but is not set.", None)
        return self._sandboxes[name]


def _expressions_in(*settings: object) -> list[Expression]:
    """Leave out the settings that are constants or are not set."""
    return [setting for setting in settings if isinstance(setting, Expression)]


def _own_secrets(draft: Draft) -> Iterator[str]:
    for entry in draft.entries.values():
        if entry.sandbox:
            yield from permissions.granted_secrets(entry.sandbox)
    notify = draft.file.approval.notify
    # Many services take a webhook's path as its password.
    if notify and notify.webhook and len(path := "".join(notify.webhook.split("/", 3)[3:])) >= 12:
        yield path


def _confinement(entry: model.ToolEntry) -> str:
    return hashlib.sha256(canonical(entry.sandbox and entry.sandbox.model_dump())).hexdigest()[:16]
