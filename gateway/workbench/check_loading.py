"""Finds every load error. Each faulty part is removed, so that it can't hide other errors."""

from __future__ import annotations

import copy
import dataclasses
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from gateway.adapters.hook.client_policy import for_hook
from gateway.base.errors import PolicyError, Problem
from gateway.policy import document
from gateway.policy.compiled import Policy
from gateway.policy.document import Document, Place
from gateway.policy.reading import read_policy
from gateway.workbench.dry import DryRuntime, HostInputs

_ROUNDS = 12
_MEANT = re.compile(r"Did you mean `(\w+)`\?")
_MISSING = object()
# Errors that may only be a result of removing something under one of these keys.
_CONSEQUENCES = {
    "No principal holds": {"principals"},
    "There is no budget": {"budgets"},
    "No tool remembers": {"remember"},
    "There is no function": {"tests"},
    "No tool named": {"sources"},
    "would lose its work": {"effect", "sandbox"},
}


class Loading(NamedTuple):
    errors: list[Problem]
    policy: Policy | None  # if there are none
    is_hook: bool = False


def load(path: Path, inputs: HostInputs) -> Loading:
    try:
        draft = _Draft(document.from_file(path.absolute(), str(path)))
    except PolicyError as error:
        return Loading(list(error.problems), None)
    for _ in range(_ROUNDS):
        try:
            file = read_policy(draft.text)
            inputs = dataclasses.replace(inputs, hook=inputs.is_hook(file))
            if inputs.hook:
                for_hook(draft.text, file)
        except PolicyError as error:
            if draft.set_aside(error.problems):
                continue
            break
        try:
            with DryRuntime(draft.text, inputs) as dry:
                if not draft.errors:
                    return Loading([], dry.runtime.policy, dry.is_hook)
        except PolicyError as error:
            place = error.problems[0].place
            if place[:1] == ("sources",):
                draft.set_aside(error.problems, whole=2)
                continue
            draft.note(error.problems)
            if inputs.server and place[:2] in ((), ("defaults", "sandbox")):
                inputs = dataclasses.replace(inputs, server=())
                continue
        break
    return Loading(sorted(draft.errors, key=lambda problem: problem.line or 0), None)


class _Draft:
    def __init__(self, text: Document) -> None:
        self._lines = dict(text.lines)
        self.text = dataclasses.replace(text, data=copy.deepcopy(text.data), lines=self._lines)
        self.errors: dict[Problem, None] = {}
        self._emptied: set[Place] = set()  # the places that were set aside, and those above them
        self._keys: set[str | int] = set()

    def note(self, problems: Iterable[Problem]) -> None:
        for problem in problems:
            causes = (keys for words, keys in _CONSEQUENCES.items() if words in problem.message)
            if not any(keys & self._keys for keys in causes):
                self.errors[problem] = None

    def set_aside(self, problems: Iterable[Problem], whole: int | None = None) -> bool:
        """Remove the faulty parts, cut to `whole` steps. Return whether to try loading again."""
        problems = list(problems)
        if not all(problem.place for problem in problems):
            self.note(problems)
            return False
        renamed = {p.place: new for p in problems if (new := self._correct_key(p))}
        healed = {(*place[:-1], new) for place, new in renamed.items()}
        problems = [problem for problem in problems if problem.place not in healed]
        self.note(p for p in problems if whole or p.place not in self._emptied)
        places = {self._removable(p.place[:whole]) for p in problems if p.place not in renamed}
        # From the end, so that taking an item out of a list moves none that is still to go.
        for place in sorted(places, key=_in_order, reverse=True):
            self._remove(place)
        return True

    def _correct_key(self, problem: Problem) -> str | None:
        """Read a misspelt key as the one that was meant, to check what it holds."""
        meant, place = _MEANT.fullmatch(problem.suggestion or ""), problem.place
        parent = self._at(place[:-1])
        if not (meant and problem.message.startswith("Unknown key")) or meant[1] in parent:
            return None
        parent[meant[1]] = parent.pop(place[-1])
        self._move_lines(place[:-1], {place[-1]: meant[1]})
        return meant[1]

    def _removable(self, place: Place) -> Place:
        """Return the place or, if the fault is that it is missing, the part that needs it."""
        while place[1:] and _stand_in(place) is None and self._at(place) is _MISSING:
            place = place[:-1]
        return place

    def _remove(self, place: Place) -> None:
        *above, last = place
        parent = self._at(above)
        self._emptied.update(place[:length] for length in range(1, len(place) + 1))
        self._keys.update(place)
        if isinstance(parent, list) and isinstance(last, int):
            self._move_lines(above, {at: at - 1 for at in range(last + 1, len(parent))})
            del parent[last]
        elif (stand_in := _stand_in(place)) is not None and parent.get(last) != stand_in:
            parent[last] = stand_in
        else:
            parent.pop(last, None)

    def _at(self, place: Iterable[str | int]) -> Any:
        value = self.text.data
        for step in place:
            try:
                value = value[step]
            except (LookupError, TypeError):
                return _MISSING
        return value

    def _move_lines(self, above: Iterable[str | int], moves: dict[Any, Any]) -> None:
        start = tuple(above)
        depth = len(start)
        moving = [p for p in self._lines if p[:depth] == start and p[depth:] and p[depth] in moves]
        moved = {(*start, moves[p[depth]], *p[depth + 1 :]): self._lines.pop(p) for p in moving}
        self._lines.update(moved)


def _stand_in(place: Place) -> Any:
    """Return a valid value for a part that every policy must have."""
    match place:
        case ("version",):
            return 1
        case ("name",):
            return "policy"
        case ("tools", _):
            return {"effect": "read"}
        case ("tools", _, "effect"):
            return "irreversible"
    return None


def _in_order(place: Place) -> list[tuple[bool, Any]]:
    return [(isinstance(step, str), step) for step in place]
