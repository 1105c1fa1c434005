"""How each tool was really used: its arguments, what people answered, and what was blocked."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from gateway.audit.search import Filter, Record
from gateway.base.jsonvalue import dump_text
from gateway.policy.compiled import Policy
from gateway.policy.evaluate import IRREVERSIBLE
from gateway.tooling.shape import type_of
from gateway.workbench.replay_gaps import why_hidden
from gateway.workbench.replay_log import PolicyLog

MOST_CHOICES = 10
_LONGEST_CHOICE = 100


@dataclass
class ValueStats:
    """The values of one argument, in bounded space."""

    count: int = 0
    types: set[str] = field(default_factory=set)
    masked: bool = False
    null: bool = False
    low: Any = None  # of numbers
    high: Any = None
    longest: int = 0  # of texts and lists
    choices: set[str | bool] | None = field(default_factory=set)  # None once they are too many
    addresses: bool = False  # whether any value names a place that data or money could go to

    def add(self, value: Any) -> None:
        if value is None:
            self.null = True
            return
        self.count += 1
        self.masked |= why_hidden(value) is not None
        self.types.add(kind := type_of(value).replace("integer", "number"))
        if kind == "number":
            self.low = value if self.low is None else min(self.low, value)
            self.high = value if self.high is None else max(self.high, value)
        elif kind in ("string", "array"):
            self.longest = max(self.longest, len(value))
        for member in value if kind == "array" else [value]:
            text = member if isinstance(member, str) else ""
            bare = len(text.split()) == 1
            self.addresses |= bare and ("@" in text or "/" in text)
            short = 0 < len(text) <= _LONGEST_CHOICE and text.isprintable() and "\\" not in text
            if self.choices is not None:
                fits = (short or isinstance(member, bool)) and not self.masked
                self.choices = self.choices | {member} if fits else None
            if self.choices is not None and len(self.choices) > MOST_CHOICES:
                self.choices = None

    @property
    def kind(self) -> str | None:
        """The argument's type, if it always had the same type and was never masked."""
        return next(iter(self.types)) if len(self.types) == 1 and not self.masked else None


class Arguments(dict[str, ValueStats]):
    calls = 0

    def add(self, args: dict[str, Any]) -> None:
        self.calls += 1
        for name, value in args.items():
            self.setdefault(name, ValueStats()).add(value)


@dataclass
class ToolUsage:
    ran: Arguments = field(default_factory=Arguments)
    approved: Arguments = field(default_factory=Arguments)  # asked only for being irreversible
    objections: int = 0  # rejections and edits
    principals: set[str | None] = field(default_factory=set)
    # The grants that would have saved a failed call, and whether its arguments named the target.
    blocked: dict[str, bool] = field(default_factory=dict)


def usage(
    log: PolicyLog, policy: Policy, only: Filter, left_out: Collection[str]
) -> dict[str, ToolUsage]:
    uses: dict[str, ToolUsage] = defaultdict(ToolUsage)
    open_calls: dict[str, tuple[ToolUsage, Record]] = {}
    for record in log.records():
        kind, id = record["kind"], record["call"]
        if kind == "decision" and record["policy"] == log.name:
            open_calls.pop(id, None)
            tool = policy.by_any_name.get(record["tool"])
            wanted = record["verdict"] != "deny" and only.admits(record, [record])
            if tool is None or not wanted or id in left_out:
                continue
            use = uses[tool.name]
            open_calls[id] = (use, record)
            if record["verdict"] == "allow":
                use.ran.add(record["args"])
                use.principals.add(record["principal"])
        elif kind == "answer" and id in open_calls and not record.get("approver_failed"):
            use, asked = open_calls[id]
            if not record["approved"] or record["edited"]:
                use.objections += 1
            elif asked["rule"] == IRREVERSIBLE:
                use.approved.add(asked["args"])
        elif kind == "outcome" and id in open_calls:
            use, decision = open_calls.pop(id)
            for blocked in record.get("blocked", ()) if record["status"] != "ok" else ():
                if (grant := blocked["grant"]) and not why_hidden(grant):
                    chosen = _is_named(blocked["tried"] + " " + grant, decision["args"])
                    use.blocked[grant] = use.blocked.get(grant, False) or chosen
    return {name: use for name, use in uses.items() if use.ran.calls}


def _is_named(target: str, args: Any) -> bool:
    """Whether the model chose the target. If so, the sandbox may be right to block it."""
    sent = dump_text(args).casefold()
    places = (word.strip('[]"').casefold() for word in target.split() if {*word} & {"/", "."})
    # The last part of a path without its ending, or a host without its port.
    names = (place.rpartition("/")[2].partition(":")[0].rsplit(".", 1)[0] for place in places)
    return "../" in sent or any(name and name in sent for name in names)
