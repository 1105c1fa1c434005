"""A loaded policy: checked, indexed by tool, and never changed afterwards."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import tzinfo
from decimal import Decimal
from typing import Any

from gateway.base.masking import Masker
from gateway.core.quorum import Quorum
from gateway.policy import model
from gateway.policy.arguments import ArgumentChecker
from gateway.policy.cel.compiler import Batch, Compiler, Expression, Reads
from gateway.policy.document import Document
from gateway.sandbox.permissions import SandboxPermissions
from gateway.tooling.tool import Tool


@dataclass(frozen=True, slots=True)
class Rule:
    id: str
    kind: str
    expression: Expression
    reason: str
    trouble: str = ""  # why the rule could not be evaluated


@dataclass(frozen=True, slots=True)
class Memo:
    """A compiled `remember` entry."""

    fact: str
    key: Expression | None
    value: Expression
    once: bool
    max_age: float | None


@dataclass(frozen=True, slots=True)
class Meter:
    """How one tool, or the model, is charged to one budget."""

    budget: str
    limit: Decimal | Expression
    per: str
    zone: tzinfo
    by: Expression | None
    amount: Decimal | Expression
    actual: Expression | None


@dataclass(frozen=True, slots=True)
class ToolPolicy:
    name: str
    alias: str  # the name in a form that model providers accept
    tool: Tool
    entry: model.ToolEntry  # with the defaults applied
    effect: str
    scopes: frozenset[str]
    arguments: ArgumentChecker
    offered_schema: dict[str, Any]
    bind: Mapping[str, Expression]
    rules: tuple[Rule, ...]  # sorted, so that their order in the file can't matter
    meters: tuple[Meter, ...]
    batch: Batch  # the expressions of `rules` and `meters` that are evaluated together
    failed: Expression | None
    withholds: tuple[Rule, ...]
    remember: tuple[Memo, ...]
    trusted: bool  # whether the tool's results are trusted
    reads: Reads  # what the rules and meters read
    reads_afterwards: Reads  # what the expressions read after the call
    recalls: bool  # whether the decision depends on the session's memory
    calls_host: bool  # whether any of its expressions calls a function from `functions=`
    in_order: bool  # true unless it is a read whose rules ignore its own history and facts
    grants: SandboxPermissions | None  # None for a tool that runs in the host or has a runner
    confinement: str  # a digest of the sandbox settings, to which approvals are bound
    approval_timeout: float
    quorum: Quorum
    masker: Masker

    @property
    def repeatable(self) -> bool:
        return self.effect == "read" or self.entry.idempotent


@dataclass(frozen=True, slots=True)
class Policy:
    name: str
    digest: str
    document: Document
    file: model.PolicyFile
    principals: Mapping[str, frozenset[str]]
    tools: Mapping[str, ToolPolicy]
    by_any_name: Mapping[str, ToolPolicy]  # by name and by alias
    counted: Mapping[str, frozenset[str]]  # the tools, and their arguments, that `history` reads
    fixed_paths: frozenset[str]  # every path that a sandbox names, and the folders above it
    follows_data: bool  # whether any rule asks about taint or trust
    model_meters: tuple[Meter, ...]
    compiler: Compiler
    masker: Masker
    warnings: tuple[str, ...]
    absent: Mapping[str, str]  # tools that are listed but were not given, each with its warning
