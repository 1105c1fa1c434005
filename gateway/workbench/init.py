"""Writes a first policy. The draft is loaded and its tests are tried before it is saved."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from gateway.base.errors import GatewayError, PolicyError
from gateway.base.text import shorten
from gateway.policy import document
from gateway.runtime.runtime import Runtime
from gateway.runtime.session import open_session
from gateway.store import Location
from gateway.tooling.shape import Shape
from gateway.workbench.dry import DryRuntime, HostInputs
from gateway.workbench.init_survey import Candidate, Survey
from gateway.workbench.yaml_writer import Commented, render

_TESTS_OF_AN_EFFECT = 5
_UNLISTED = {"call": "an_unlisted_tool", "expect": "deny", "rule": "allowlist"}
_ABOUT_TOOLS = (
    "Only these tools can be called. `read` and `write` run unless a rule objects.",
    "`irreversible` asks a person unless an `allow` rule matches. Rules look like this:",
    "  rules:",
    "    - {deny: args.amount > 1000, reason: A manager handles these.}",
    "    - allow: args.amount <= 100",
)
_ABOUT_GRANTS = "A tool can use only the paths, hosts and variables that its `sandbox` grants."
_ABOUT_DEFAULTS = {
    "python": "Tools with no `sandbox` of their own share one worker, and so the file's variables.",
    "schemas": "Your handlers share one confined worker. Add read, write, network or env grants.",
}
_ABOUT_SOURCES = {
    "python": "paths are relative to this file",
    "schemas": "for check and test; pass the handlers to Gateway(tools=[…])",
    "mcp": "a server that the gateway starts can use only what its `sandbox` grants",
}
_FORMATS = {
    "date": "2027-01-04",
    "date-time": "2027-01-04T09:30:00Z",
    "time": "09:30:00",
    "duration": "PT1H",
    "email": "someone@example.com",
    "uri": "https://example.com/",
    "uuid": "00000000-0000-4000-8000-000000000000",
}
_DEEPEST, _MOST = 4, 10


def write_policy(survey: Survey, name: str, path: Path, store: Location, *, replace: bool) -> None:
    """A tool that no policy could load goes to `survey.left_out`."""
    with _draft_beside(path) as draft:
        tests = None
        while tests is None:
            if not survey.candidates:
                causes = "".join(f"\n  {tool}: {why}" for tool, why in survey.left_out.items())
                raise GatewayError(f"No tools were found that a policy could list.{causes}")
            draft.write_text(_text(survey, name, ()), encoding="utf-8")
            try:
                text = dataclasses.replace(
                    document.from_file(draft, str(path)), name=None, lines={}
                )
                with DryRuntime(text, HostInputs(store=store, hook=False)) as dry:
                    tests = list(_tests(dry.runtime, survey.candidates))
            except PolicyError as error:
                _leave_out(survey, error)
        with path.open("w" if replace else "x", encoding="utf-8") as file:
            file.write(_text(survey, name, tests))


@contextlib.contextmanager
def _draft_beside(path: Path) -> Iterator[Path]:
    """Make a temporary file in the policy's folder, so that relative paths stay the same."""
    try:
        descriptor, name = tempfile.mkstemp(".yaml", ".draft-", path.absolute().parent)
        os.close(descriptor)
        try:
            yield Path(name)
        finally:
            os.unlink(name)
    except OSError as error:
        raise GatewayError(f"{path} can't be written: {error.strerror}.") from None


def _leave_out(survey: Survey, error: PolicyError) -> None:
    faulty = {
        p.place[1]: p.message for p in error.problems if p.place[:-1] and p.place[0] == "tools"
    }
    kept = [one for one in survey.candidates if one.tool.name not in faulty]
    if len(kept) == len(survey.candidates):
        raise error
    survey.candidates = kept
    survey.left_out |= {str(name): why for name, why in faulty.items()}


def _tests(runtime: Runtime, candidates: Sequence[Candidate]) -> Iterator[dict[str, Any]]:
    session, written = open_session(runtime), Counter[str]()
    for candidate in candidates:
        name, effect = candidate.tool.name, candidate.effect
        args = _sample(runtime.policy.tools[name].arguments.shape)
        expected = "ask" if effect == "irreversible" else "allow"
        if written[effect] < _TESTS_OF_AN_EFFECT and session.check(name, args).verdict == expected:
            written[effect] += 1
            yield {"call": name, **({"args": args} if args else {}), "expect": expected}
    if _UNLISTED["call"] not in runtime.policy.tools:
        yield _UNLISTED


def _text(survey: Survey, name: str, tests: Sequence[dict[str, Any]]) -> str:
    (kind,) = survey.source
    budget = Commented(
        {"limit": 1, "per": "session"}, "US dollars, for a model that the gateway calls"
    )
    policy: dict[str, Any] = {
        "version": 1,
        "name": Commented(name, "budgets, sessions and approvals are kept under it"),
        "sources": Commented([Commented(survey.source)], _ABOUT_SOURCES[kind]),
        "budgets": Commented(
            {"model_usd": budget},
            above=("A local model needs a price, as in `prices: {NAME: {input: 0, output: 0}}`.",),
            gap=True,
        ),
    }
    if survey.default_sandbox:
        sandbox = Commented(survey.default_sandbox, above=(_ABOUT_DEFAULTS[kind],))
        policy["defaults"] = Commented({"sandbox": sandbox}, gap=True)
    about = (*_ABOUT_TOOLS, *([_ABOUT_GRANTS] if kind == "python" else ()))
    about += tuple(f"Left out: {tool}. {why}" for tool, why in survey.left_out.items())
    entries = {one.tool.name: _entry(one) for one in survey.candidates}
    policy["tools"] = Commented(entries, above=about, gap=True)
    if tests:
        lines = [Commented(test) for test in tests]
        policy["tests"] = Commented(
            lines, above=("`gateway test` runs these, and no tool.",), gap=True
        )
    return render(policy, ("Written by `gateway init`. Each effect is a guess: check it.",))


def _entry(candidate: Candidate) -> Commented:
    entry: dict[str, Any] = {"effect": Commented(candidate.effect, candidate.why)}
    if candidate.sandbox is not None:
        entry["sandbox"] = candidate.sandbox
    summary = shorten(candidate.tool.description.strip().partition("\n")[0], 70)
    return Commented(entry, summary, above=tuple(dict.fromkeys(candidate.notes)))


def _sample(shape: Shape, depth: int = 0) -> Any:
    """Guess a value that has only the required fields. The caller checks whether it fits."""
    if depth > _DEEPEST:
        return None
    if shape.choices:
        return next((choice for choice in shape.choices if choice is not None), None)
    types = shape.types or {"object" if depth == 0 else "string"}
    if "object" in types:
        wanted = [name for name in shape.fields if name in shape.required]
        return {name: _sample(shape.fields[name], depth + 1) for name in wanted}
    if "string" in types:
        known = (_FORMATS[name] for name in shape.keyword("format") if name in _FORMATS)
        shortest, longest = _bound(shape, "minLength", 0), _bound(shape, "maxLength", 100)
        return next(known, "example".ljust(min(int(shortest), 100), "x")[: int(longest)])
    if "array" in types:
        count = min(int(_bound(shape, "minItems", 1)), _MOST)
        return [_sample(shape.items, depth + 1)] * count
    if "boolean" in types or types == {"null"}:
        return False if "boolean" in types else None
    low = max(_bound(shape, "minimum", -math.inf), _bound(shape, "exclusiveMinimum", -math.inf) + 1)
    high = min(_bound(shape, "maximum", math.inf), _bound(shape, "exclusiveMaximum", math.inf) - 1)
    if low > high:
        return (low + high) / 2
    number = min(max(1, low), high)
    return int(number) if number == int(number) else number


def _bound(shape: Shape, keyword: str, otherwise: float) -> float:
    stated = (value for value in shape.keyword(keyword) if type(value) in (int, float))
    return float(next(stated, otherwise))
