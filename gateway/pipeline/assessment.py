"""Steps 1 to 4 for one call: all that `check` says, and all that a call is admitted on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal, NamedTuple

from gateway.approval.stored import grant_covers
from gateway.base.jsonvalue import dump, ordered
from gateway.pipeline import budgets
from gateway.pipeline.engine import Engine
from gateway.pipeline.memory import SessionMemory
from gateway.policy import decide
from gateway.policy.arguments import Frozen
from gateway.policy.compiled import Policy, ToolPolicy
from gateway.policy.decide import Identity, Judgement, Refusal
from gateway.store.effects import Running

REPEAT = "already succeeded"
AFTER_UNKNOWN = "after unknown"


class Decision(NamedTuple):
    """What would happen to a call now."""

    verdict: Literal["allow", "ask", "deny"]
    rule: str | None = None
    reason: str = ""


@dataclass(slots=True)
class Standing:
    """What the store adds to the policy's judgement."""

    asks: dict[str, str]
    holds: Sequence[budgets.Hold] = ()
    grant: dict[str, Any] | None = None
    origin: str | None = None  # the idempotency key of an identical call that ended `unknown`
    calls_made: Decimal | None = None

    @property
    def grantable(self) -> bool:
        return REPEAT not in self.asks and AFTER_UNKNOWN not in self.asks


class Assessment:
    """`judge` applies the policy, and may take time. `consult` is quick, and reads the store."""

    __slots__ = (
        "_digest",
        "_engine",
        "alongside",
        "bound",
        "frozen",
        "identity",
        "judgement",
        "memory",
        "name",
        "policy",
        "raw",
        "refusal",
        "sent",
        "stated",
        "tool",
    )
    policy: Policy
    judgement: Judgement
    memory: SessionMemory

    def __init__(self, engine: Engine, identity: Identity, name: Any, raw: Any) -> None:
        self._engine, self.identity, self.name, self.raw = engine, identity, name, raw
        self.sent: dict[str, Any] | None = None
        self.tool: ToolPolicy | None = None
        self.frozen: Frozen | None = None
        self.refusal: Refusal | None = None
        self.bound: dict[str, Any] = {}
        self.stated: dict[str, Any] | None = None  # what was sent, if `raw` adds defaults to that
        self.alongside: Sequence[Running] = ()  # the session's calls that have not ended
        self._digest = ""

    def judge(self, policy: Policy) -> None:
        """May be called again. The arguments are frozen anew only under a new policy."""
        self.policy, self.refusal = policy, None
        store, root = self._engine.store, self.identity.root
        memory = self.memory = SessionMemory(store, policy.name, root, self.alongside)
        try:
            if self.sent is None:
                self.sent = decide.parse_arguments(policy, self.raw)
            tool = decide.find_tool(policy, self.identity, self.name)
            if self.frozen is None or tool is not self.tool or (tool.recalls and tool.bind):
                self.tool, self.frozen, self._digest = tool, None, ""
                if tool.bind:
                    self.bound = decide.bind(policy, self.identity, memory, tool)
                self.frozen = decide.freeze(tool, self.sent, self.bound if tool.bind else {})
            self.judgement = decide.judge(policy, self.identity, memory, tool, self.frozen.json)
            self._engine.breakers.check(tool)
        except Refusal as refusal:
            self.refusal = refusal

    @property
    def is_plain_read(self) -> bool:
        """Whether nothing in the store bears on it."""
        return (
            self.refusal is None
            and self.tool is not None
            and not self.tool.in_order
            and not (self.judgement.asks or self.judgement.charges or self.policy.file.limits.calls)
        )

    @property
    def tool_name(self) -> str:
        return self.tool.name if self.tool else decide.printable(self.name)

    @property
    def as_sent(self) -> dict[str, Any] | str:
        """The arguments or, if they could not be parsed, the start of their text."""
        return decide.printable(self.raw, 12_000) if self.sent is None else self.sent

    @property
    def digest(self) -> str:
        """Equal for identical calls by one principal under one policy."""
        if not self._digest:
            args = self.frozen.json if self.frozen else self.as_sent
            if self.frozen and self.tool and self.tool.arguments.generated:
                stated = self.sent if self.stated is None else self.stated
                args = self.tool.arguments.chosen(args, (stated or {}) | self.bound)
            whole = dump((self.policy.name, self.identity.principal, self.tool_name, ordered(args)))
            self._digest = self._engine.store.keys.digest(whole)
        return self._digest

    def consult(self, hold_requests: Callable[[], object] | None = None) -> Standing:
        """Raises Refusal. If it may ask, `hold_requests` is called before any budget is held."""
        if self.refusal:
            raise self.refusal
        store, policy, who, tool = self._engine.store, self.policy, self.identity, self.tool
        assert tool is not None and self.frozen is not None
        asks, charges = self.judgement.asks, self.judgement.charges
        limit = policy.file.limits.calls
        made = budgets.calls_made(store, policy, who, limit) if limit else None
        repeatable = tool.effect == "read" and not asks
        marks = {} if repeatable else store.effects.marks(who.root, lambda: self.digest)
        if "succeeded" in marks and tool.effect == "irreversible":
            asks = {REPEAT: "The identical call has already succeeded in this session."} | asks
        elif self.alongside and tool.effect == "irreversible" and self._is_under_way():
            asks = {REPEAT: "The identical call is under way in this session."} | asks
        if "unknown" in marks:
            asks = {AFTER_UNKNOWN: "The identical call may or may not have taken effect."} | asks
        if asks and charges and hold_requests:
            hold_requests()
        # Last, since every call that draws on a budget waits for the one that has looked it up.
        holds = budgets.look_up(store, policy, who, charges) if charges else ()
        budgets.check(holds)
        standing = Standing(asks, holds, None, marks.get("unknown"), made)
        if not asks:
            return standing
        if "rejected" in marks:
            raise Refusal("rejected", *marks["rejected"])
        if standing.grantable:
            for grant in store.grants.for_call(policy.name, tool.name, who.root):
                if grant_covers(grant, self.reach(asks), tool.quorum):
                    standing.grant = grant
                    break
        return standing

    def _is_under_way(self) -> bool:
        return any(work.digest == self.digest for work in self.alongside)

    def reach(self, asks: dict[str, str]) -> dict[str, Any]:
        """What an approval or a grant has to cover."""
        assert self.tool is not None and self.frozen is not None
        return {
            "tool": self.tool.name,
            "args": self.frozen.json,
            "asks": asks,
            "confinement": self.tool.confinement,
            "principal": self.identity.principal,
            "root": self.identity.root,
        }

    def decision(self) -> Decision:
        try:
            standing = self.consult()
        except Refusal as refusal:
            return Decision("deny", refusal.rule, refusal.reason)
        if standing.grant:
            return Decision("allow", f"grant {standing.grant['id']}")
        if standing.asks:
            return Decision("ask", next(iter(standing.asks)), " ".join(standing.asks.values()))
        return Decision("allow", self.judgement.allowed_by)
