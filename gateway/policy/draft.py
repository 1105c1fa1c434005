"""A policy that is being checked: its entries with defaults applied, and its problems so far."""

from __future__ import annotations

from gateway.base.errors import Problem
from gateway.policy import model
from gateway.policy.document import MAX_PROBLEMS, Document, Place


class Draft:
    def __init__(self, document: Document, file: model.PolicyFile) -> None:
        self.document, self.file = document, file
        self.entries = {name: _with_defaults(e, file.defaults) for name, e in file.tools.items()}
        self.principals = {name: frozenset(p.scopes) for name, p in file.principals.items()}
        self.scopes = frozenset[str]().union(*self.principals.values())
        self.problems: dict[Problem, None] = {}
        self.warnings: dict[str, None] = {}

    def place(self, name: str, field: str) -> Place:
        """Return where a tool's setting was written: in its own entry, or in `defaults`."""
        inherited = field not in self.file.tools[name].model_fields_set
        from_defaults = inherited and field in self.file.defaults.model_fields_set
        return (*(("defaults",) if from_defaults else ("tools", name)), field.rstrip("_"))

    def problem(self, place: Place, message: str, fix: str | None) -> None:
        self.problems[self.document.problem(place, message, fix)] = None
        if len(self.problems) > MAX_PROBLEMS:
            raise self.document.error(self.problems)

    def warn(self, place: Place, message: str, fix: str | None) -> None:
        self.warnings[str(self.document.problem(place, message, fix))] = None


def _with_defaults(entry: model.ToolEntry, defaults: model.Defaults) -> model.ToolEntry:
    inherited = defaults.model_fields_set - entry.model_fields_set
    update = {field: getattr(defaults, field) for field in inherited}
    added = {"scopes": defaults.scopes + entry.scopes, "redact": defaults.redact + entry.redact}
    return entry.model_copy(update=update | added)
