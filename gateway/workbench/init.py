"""Writes a first policy. The draft is loaded and its tests are tried before it is saved."""

from __future__ import annotations

import contextlib
import dataclasses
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
from gateway.workbench.dry import DryRuntime, HostInputs
from gateway.workbench.init_samples import sample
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
        args = sample(runtime.policy.tools[name].arguments.shape)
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
