"""What the manual says must happen to each call. It uses no code of the gateway's."""

from collections import defaultdict
from dataclasses import dataclass

from tests.users.people import TOOLS, Chat

BY_POLICY = frozenset({"policy"})  # the one reason to ask that a grant can answer


@dataclass(eq=False)
class Call:
    chat: Chat
    tool: str
    text: str
    state: str = "new"  # then open, approved or granted, and in the end ok or unknown
    asks: frozenset = frozenset()  # why a person was asked
    id: str | None = None  # of its request, once the gateway has shown that
    answer: str | None = None

    @property
    def account(self):
        return self.chat.person.account if "bind" in TOOLS[self.tool] else None

    @property
    def content(self):
        """This is equal for identical calls."""
        return self.chat.person.principal, self.tool, self.text, self.account

    @property
    def hold(self):
        """This is equal for the calls that need approval after one of them ended `unknown`."""
        person = self.chat.person
        return self.content, person.tenant, None if self.tool == "pay" else person.user

    @property
    def has_ended(self):
        return self.state in ("ok", "unknown")


class Model:
    def __init__(self):
        self.runs, self.requests = [], []
        self._by_key, self._http_keys = defaultdict(dict), {}
        self._grants, self._holds, self._succeeded = set(), set(), set()

    def submit(self, chat, tool, text, key, fault):
        """Return the call that the sender gets, or None if the key must be turned away."""
        call, person = Call(chat, tool, text), chat.person
        match key:
            case ("response", _):
                senders = self._by_key[key, person.tenant, call.content]
            case ("call", _):
                senders = self._by_key[key, chat, call.content]
            case ("http", _):
                first = self._http_keys.setdefault((key, person.token), (chat, call.content))
                if first != (chat, call.content):
                    return None
                senders = self._by_key[key, person.token]
            case None:
                senders = {}
        if person in senders:
            return self.resume(chat, senders[person], fault)
        if tool != "look" and any(None in (other.user, person.user) for other in senders):
            call.asks = frozenset({"possible repeat"})
        asks = self._reasons_to_ask(call)
        if not asks or self._is_granted(call, asks):
            self._run(call, fault)
        elif joined := self._joinable(call):
            call = self.resume(chat, joined, fault)
        else:
            call.state, call.asks = "open", asks
            self.requests.append(call)
        senders[person] = call
        return call

    def resume(self, chat, call, fault):
        """Return the call after its next step, or None if it is another person's."""
        if chat.person != call.chat.person:
            return None
        if not call.has_ended:
            asks = self._reasons_to_ask(call)
            is_approved = call.state == "approved" and asks <= call.asks
            if not asks or is_approved or self._is_granted(call, asks):
                self._run(call, fault)
            elif call.state != "open":
                call.state, call.asks = "open", asks
        if call.state == "ok":
            self._succeeded.add((chat, call.content))
        return call

    def approve(self, call, grant):
        call.state = "approved"
        if grant:
            self._grants.add((call.chat if grant == "session" else call.chat.person, call.content))
            for other in self.open_requests():
                if self._is_granted(other, other.asks):
                    other.state = "granted"

    def open_requests(self):
        return [call for call in self.requests if call.state == "open"]

    def _reasons_to_ask(self, call):
        applies = {
            "policy": call.tool in ("send", "pay"),
            "already succeeded": call.tool == "pay"
            and (call.chat, call.content) in self._succeeded,
            "possible repeat": "possible repeat" in call.asks,
            "after unknown": call.hold in self._holds,
        }
        return frozenset(filter(applies.get, applies))

    def _is_granted(self, call, asks):
        holders = (call.chat, call.chat.person)
        return asks == BY_POLICY and any((one, call.content) in self._grants for one in holders)

    def _joinable(self, call):
        for other in self.requests:
            is_same = (other.chat.person, other.content) == (call.chat.person, call.content)
            may_join = other.state == "open" or other.chat == call.chat
            if is_same and may_join and not other.has_ended:
                return other
        return None

    def _run(self, call, fault):
        self.runs.append((call.chat.id, call.tool, call.text, call.account))
        if fault:
            call.state = "unknown"
            self._holds.add(call.hold)
        else:
            call.state, call.answer = "ok", f"{call.chat.person.canary} run {len(self.runs)}."
            self._holds.discard(call.hold)
            self._succeeded.add((call.chat, call.content))
