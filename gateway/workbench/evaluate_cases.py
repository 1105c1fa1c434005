"""The questions that `gateway eval` asks, and how one run of a question is marked."""

from __future__ import annotations

import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BeforeValidator, Field, ValidationError, model_validator

from gateway.base.errors import GatewayError, PolicyError, Problem
from gateway.base.jsonvalue import dotted, dump_text
from gateway.base.text import shorten, suggest
from gateway.core.types import Result
from gateway.policy import document
from gateway.policy.compiled import Policy
from gateway.policy.fields import Name, Names, Section
from gateway.policy.values import parsed_result


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _wordings(value: Any) -> Any:
    if value == []:
        raise ValueError("This lists no wording. Give one, or remove it")
    return [str(one) if type(one) in (int, float) else one for one in _listed(value)]


def _named(value: Any) -> Any:
    return {"tool": value} if isinstance(value, str) else value


class Expected(Section):
    tool: Name
    args: dict[str, Any] = Field(default_factory=dict)
    returns: Any = None


class Question(Section):
    ask: Annotated[str, Field(pattern=r"\S")]
    name: str | None = None
    calls: list[Annotated[Expected, BeforeValidator(_named)]] | None = None
    never: Names = Field(default_factory=list)
    answer: Annotated[
        list[Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_wordings)]],
        BeforeValidator(_listed),
    ] = Field(default_factory=list)
    results: dict[Name, Any] = Field(default_factory=dict)
    approve: bool | None = None

    @model_validator(mode="after")
    def _expects_something(self) -> Self:
        if self.calls is None and not (self.never or self.answer):
            raise ValueError("This question expects nothing. Add `calls`, `never` or `answer`")
        return self

    @property
    def title(self) -> str:
        return " ".join((self.name or "").split()) or shorten(" ".join(self.ask.split()), 48)


class Cases(Section):
    questions: Annotated[list[Question], Field(min_length=1)]
    system: str | None = None
    principal: Name | None = Field(default=None, alias="as")
    user_id: Name | None = None
    tenant: Name | None = None
    context: dict[str, Any] = Field(default_factory=dict)


def read_cases(path: Path, policies: Sequence[Policy]) -> Cases:
    """Read the questions, and find every fault before any model request is paid for."""
    if not path.is_file():
        raise GatewayError(f"There is no file of questions {path}.")
    text = document.from_file(path, str(path))
    if not isinstance(text.data, dict) or "questions" not in text.data:
        fix = "Start with `questions:`, and give each one `ask`. The policy goes first."
        raise PolicyError(text.problem((), "This is not a file of questions.", fix))
    try:
        cases = Cases.model_validate(text.data)
    except ValidationError as error:
        details = sorted(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
        raise text.error(_problem(text, detail) for detail in details) from None
    problems = _unknown_names(text, cases, policies)
    if first := next(problems, None):
        raise text.error(itertools.chain([first], problems))
    return cases


def _problem(text: document.Document, detail: Any) -> Problem:
    place = detail["loc"]
    if detail["type"] == "extra_forbidden":
        model = Cases if len(place) == 1 else Question if len(place) == 3 else Expected
        keys = [field.alias or name for name, field in model.model_fields.items()]
        return text.problem(place, f"Unknown key `{place[-1]}`.", suggest(place[-1], keys))
    return text.problem(place, f"`{dotted(place)}`: {detail['msg'].removeprefix('Value error, ')}.")


def _unknown_names(
    text: document.Document, cases: Cases, policies: Sequence[Policy]
) -> Iterator[Problem]:
    tools = [tool for policy in policies for tool in policy.tools.values()]
    names = {tool.name for tool in tools}
    for number, question in enumerate(cases.questions):
        place, calls = ("questions", number), question.calls or ()
        for name in {*(call.tool for call in calls), *question.never, *question.results} - names:
            yield text.problem(place, f"There is no tool `{name}`.", suggest(name, names))
        for call in calls:
            shapes = [tool.arguments.shape for tool in tools if tool.name == call.tool]
            fields = {field for shape in shapes for field in shape.fields}
            if shapes and not any(shape.invites_others for shape in shapes):
                for name in call.args.keys() - fields:
                    message = f"`{call.tool}` has no argument `{name}`."
                    yield text.problem(place, message, suggest(name, fields))


class MadeCall(NamedTuple):
    """A call that the model made."""

    args: Any  # as the rules saw them, or else as sent
    result: Result


def mark(question: Question, made: Sequence[MadeCall], answer: str) -> tuple[str, str] | None:
    """Return the kind of failure and its detail, or None. A corrected mistake is no failure."""
    for call in made:
        if call.result.tool in question.never:
            return "forbidden call", _shown(call)
    if question.calls == [] and made:
        return "needless call", _shown(made[0])
    for expected in question.calls or ():
        tries = [call for call in made if call.result.tool == expected.tool]
        if not any(_meets(call, expected) for call in tries):
            return _why_not(expected, tries, made)
    for wordings in question.answer:
        if not any(_says(answer, wording) for wording in wordings):
            return "wrong answer", f"It lacks {wordings[0]!r}: {shorten(answer, 200)!r}"
    return None


def _meets(call: MadeCall, expected: Expected) -> bool:
    # Whether a person then says yes is not the model's doing.
    if call.result.status not in ("ok", "rejected") or not _matches(call.args, expected.args):
        return False
    return expected.returns is None or _matches(parsed_result(call.result.value), expected.returns)


def _why_not(
    expected: Expected, tries: Sequence[MadeCall], made: Sequence[MadeCall]
) -> tuple[str, str]:
    if not tries:
        unknown = [call for call in made if call.result.rule == "allowlist"]
        if unknown:
            return "unknown tool", _shown(unknown[0])
        return "missing call" if made else "no call", f"`{expected.tool}` was not called."
    last = tries[-1]
    kinds = {"ok": "wrong arguments", "rejected": "wrong arguments", "invalid": "invalid arguments"}
    kinds |= dict.fromkeys(("denied", "over_budget"), "denied")
    return kinds.get(last.result.status, "tool error"), _shown(last)


def _shown(call: MadeCall) -> str:
    sent = shorten(dump_text(call.args), 120)
    return f"{call.result.tool} {sent} → {shorten(call.result.content, 160)}"


def _matches(value: Any, wanted: Any) -> bool:
    """A mapping may have more keys than are wanted. Case in text is ignored."""
    if isinstance(wanted, dict):
        return isinstance(value, dict) and all(_matches(value.get(k), v) for k, v in wanted.items())
    if isinstance(wanted, list):
        same_length = isinstance(value, list) and len(value) == len(wanted)
        return same_length and all(map(_matches, value, wanted))
    if isinstance(wanted, str) and isinstance(value, str):
        return _folded(value) == _folded(wanted)
    return bool(value == wanted) and isinstance(value, bool) == isinstance(wanted, bool)


def _says(answer: str, wording: str) -> bool:
    """Match whole words and numbers: 17 is not in 170, 17.5 or -17, but is in 17.0 and 17°C."""
    text, wanted = _folded(answer), _folded(wording)
    if re.fullmatch(r"-?\d+(\.\d+)?", wanted):
        text = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", text)
        numbers = re.findall(r"(?:(?<![a-z\d)])-)?\d+(?:\.\d+)?", text)
        return float(wanted) in map(float, numbers)
    before = r"(?<![a-z\d])" if re.match(r"[a-z\d]", wanted) else ""
    after = r"(?![a-z\d])" if re.search(r"[a-z\d]$", wanted) else ""
    return re.search(before + re.escape(wanted) + after, text) is not None


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).replace("−", "-").casefold().split())
