"""The dialogue about one request, which is the same on every screen."""

from __future__ import annotations

import itertools
import time
import unicodedata
from collections.abc import Callable, Iterator
from typing import Literal, TypeVar

from gateway.approval.prompt import card, layout
from gateway.approval.prompt.draft import Draft
from gateway.approval.prompt.screen import Closed, Interrupted, Row, Screen, Style
from gateway.approval.prompt.user import os_user
from gateway.approval.request import Answer, Request
from gateway.base.units import parse_duration

QUIET_SECONDS = 0.5  # longer than the gap between two keys, or two parts of a paste
# Someone may be about to answer the prompt that was withdrawn.
QUIET_SECONDS_AFTER_CLOSE = 1.5
_ROWS_FOR_QUESTION = 4

_WORDS = {
    word: action
    for action, words in {
        "approve": "y yes approve",
        "reject": "n no r reject",
        "edit": "e edit",
        "undo": "u undo",
        "grant": "g grant",
        "view": "v view",
        "all": "a all",
        "skip": "s skip",
        "quit": "q quit",
    }.items()
    for word in words.split()
}

T = TypeVar("T")


class Skip(Exception):
    """In the inbox: leave this request for later."""


class Quit(Exception):
    """In the inbox: stop, and leave every request as it is."""


class _Rejected(Exception):
    def __init__(self, reason: str | None) -> None:
        self.reason = reason


def parse_span(text: str) -> Literal["session"] | float:
    """Parse how long a grant lasts: `session`, or a duration."""
    return "session" if _normalized(text) == "session" else parse_duration(text)


class Dialogue:
    _last_closed = float("-inf")

    def __init__(
        self, request: Request, screen: Screen, counter: Callable[[], str], *, inbox: bool = False
    ) -> None:
        self._request = request
        self._screen = screen
        self._counter = counter
        self._inbox = inbox
        self._draft = Draft(request)
        self._shown = False

    def run(self) -> Answer | None:
        """Return the person's answer, or None if the request closed first."""
        try:
            since_close = time.monotonic() - Dialogue._last_closed
            self._screen.discard_input(max(QUIET_SECONDS, QUIET_SECONDS_AFTER_CLOSE - since_close))
            self._screen.ring()
            self._shown = True
            answer = self._converse()
        except _Rejected as rejected:
            answer = Answer(False, reason=rejected.reason, by=os_user())
        except Interrupted:
            if self._inbox:
                raise Quit from None
            answer = Answer(False, by=os_user())
        except Closed:
            if self._shown:
                Dialogue._last_closed = time.monotonic()
                self._say(self._why_closed(), "title")
            return None
        if not self._inbox:  # the inbox reports only once the store has taken the answer
            self._say(f"You {'approved' if answer.approved else 'rejected'} the call.", "title")
        return answer

    def _converse(self) -> Answer:
        self._show_call()
        while True:
            self._say(self._choices())
            action, rest = self._choose("Approve?")
            edited = self._draft.edited
            if action == "approve" and self._draft.problem:
                self._correct("This edit would be refused. Edit again, undo it or reject the call.")
            elif action == "approve":
                return Answer(True, args=edited, by=os_user())
            elif action == "edit":
                self._edit(rest)
            elif action == "grant":
                if answer := self._grant(rest):
                    return answer
            elif action == "undo" and edited is not None:
                self._draft = Draft(self._request)
                self._show_call()
            elif action == "view":
                self._show_call()
            else:
                self._correct("Nothing was decided. Type one of these letters, then Enter.")

    def _choices(self) -> str:
        edited = self._draft.edited is not None
        offered = {
            "[y] approve once": not edited,
            "[y] approve as edited": edited and not self._draft.problem,
            "[n] reject": True,
            "[e] edit": True,
            "[u] undo": edited,
            "[g] grant": self._request.grantable and not edited,
            "[v] view": True,
            "[s] skip": self._inbox,
            "[q] quit": self._inbox,
        }
        return "  ".join(choice for choice, available in offered.items() if available)

    def _show_call(self) -> None:
        width = self._screen.size[0]
        heading = f"Approval {self._counter()}, {card.time_left(self._request)}"
        rows = [card.title(heading, width), card.call(self._request, width, self._draft.edited)]
        if self._draft.problem:
            rows.append(layout.field("Refused", self._draft.problem, width, "warning"))
        elif self._draft.edited is not None and self._request.check_edit is None:
            unchecked = "The edit is checked after you approve it. If it fails, the call ends."
            rows.append(layout.field("Unchecked", unchecked, width, "warning"))
        self._page(itertools.chain([Row("")], *rows))

    def _page(self, rows: Iterator[Row]) -> None:
        """Returns only when every row has been shown."""
        everything = False
        page = self._next_page(rows)
        while page:
            if self._request.closed.is_set():
                raise Closed
            self._screen.show(page)
            page = self._next_page(rows)
            while page and not everything:
                action, _ = self._choose("More: Enter, [a] all, [n] reject?")
                everything = action == "all"
                if action in ("", "all"):
                    break
                self._correct("There is more to read first. Enter shows the next page.")

    def _next_page(self, rows: Iterator[Row]) -> list[Row]:
        return list(itertools.islice(rows, max(1, self._screen.size[1] - _ROWS_FOR_QUESTION)))

    def _choose(self, question: str) -> tuple[str, str]:
        """Return an action and the words after it. Reject, skip and quit work at any question."""
        line = self._screen.ask(
            lambda: f"({self._counter()}, {card.time_left(self._request)}) {question} "
        )
        word, rest = [*line.strip().split(maxsplit=1), "", ""][:2]
        action = _WORDS.get(_normalized(word).rstrip(",:"), "unknown") if word else ""
        if action == "reject":
            reason = rest or self._line("Reason, for the model (Enter for none): ")
            raise _Rejected(reason.strip().encode(errors="replace").decode() or None)
        if rest and action not in ("edit", "grant"):
            return "unknown", ""  # "yes, but only 40" is not a yes
        if self._inbox and action in ("skip", "quit"):
            raise Skip if action == "skip" else Quit
        return action, rest

    def _edit(self, words: str) -> None:
        draft = self._draft

        def target(text: str) -> tuple[str, bool]:
            text = text.strip()
            sign = text[0] if text[0] in "+-" and text not in draft.args else ""
            return draft.pick(text.removeprefix(sign), new=sign == "+"), sign == "-"

        if not words:
            self._say("Give a name or number. +NAME adds an argument, and -NAME removes one.")
        chosen = self._until_valid("Edit which argument (Enter goes back)? ", target, words)
        if chosen is None:
            return
        name, remove = chosen
        if remove:
            draft.remove(name)
        else:
            form = "text, or a JSON string in quotes" if draft.holds_text(name) else "JSON"
            recall = draft.as_typed(name) if self._screen.can_recall else ""
            hint = " The Up key brings the present value." if recall else ""
            self._say(f"Type `{name}` as {form}. Enter alone goes back.{hint}")

            def assign(text: str) -> bool:
                draft.set(name, text)
                return True

            if not self._until_valid("New value: ", assign, recall=recall):
                return
        self._show_call()

    def _grant(self, words: str) -> Answer | None:
        if not self._request.grantable:
            self._correct("This call can only be approved once; it can't be granted.")
            return None
        if self._draft.edited is not None:
            self._correct("An edited call can't be granted. Approve it once, or undo the edit.")
            return None
        question = "For how long: `session`, or a time such as 30m (Enter goes back)? "
        span = self._until_valid(question, parse_span, words)
        if span is None:
            return None
        free: list[str] = []
        if self._draft.unbound:
            self._say("Later calls must repeat each argument, except those that you free.")
            question = "Free which arguments (names or numbers; Enter for none)? "
            free = self._until_valid(question, self._draft.pick_all) or []
        self._page(card.reach(self._request, span, free, self._screen.size[0]))
        while True:
            answer = _normalized(self._line("Grant this? [y] grant  [n] go back: "))
            if _WORDS.get(answer) == "approve":
                return Answer(True, grant=span, free=tuple(free), by=os_user())
            if _WORDS.get(answer) == "reject":
                self._say("Nothing was granted.")
                return None
            self._correct("Type y or n, then Enter.")

    def _until_valid(
        self, question: str, read: Callable[[str], T], given: str = "", recall: str = ""
    ) -> T | None:
        """Ask until `read` accepts the line. Return None if the line is empty."""
        line = given or self._line(question, recall=recall)
        while line.strip():
            try:
                return read(line)
            except ValueError as error:
                self._correct(str(error))
            line = self._line(question, typed=line, recall=recall)
        return None

    def _line(self, question: str, typed: str = "", recall: str = "") -> str:
        return self._screen.ask(lambda: question, typed=typed, recall=recall)

    def _correct(self, text: str) -> None:
        # What was not understood may be the first line of a paste, with a `y` further down.
        self._screen.discard_input(QUIET_SECONDS)
        self._say(text, "warning")

    def _say(self, text: str, style: Style = "plain") -> None:
        self._screen.show(layout.note(text, self._screen.size[0], style))

    def _why_closed(self) -> str:
        if time.time() >= self._request.expires - 0.1:
            return "Closed: time ran out."
        return "Closed: it was answered elsewhere, or the caller left."


def _normalized(text: str) -> str:
    """Ignore case, and read the full-width letters of a Chinese keyboard as plain letters."""
    return unicodedata.normalize("NFKC", text).strip().lower()
