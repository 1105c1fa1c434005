"""A seeded run: people take random steps, and the gateway must do just what the model does.

A run is a series of scenes. In a scene, two people with two sessions each send one identical call
again and again, with the same few response ids, call ids and idempotency keys.
"""

import itertools
import random
import re
from collections import Counter
from functools import partial

from gateway import SessionError
from gateway.core.wording import PENDING
from tests.server import office
from tests.users.model import BY_POLICY, Model
from tests.users.people import PAIRS, PEOPLE, TOOLS
from tests.users.ways import KEYS, TURNED_AWAY, is_killed_in

STEPS_IN_SCENE = 16


class Violation(AssertionError):
    """The gateway did something that the model does not."""


class Run:
    def __init__(self, ways, seed, kills):
        self.ways, self.model, self.random = ways, Model(), random.Random(seed)
        self.seen = Counter()  # what has happened, to show that the run was not idle
        self._seed, self._kills, self._steps = seed, kills, []
        self._chats = {person: [ways.open(person), ways.open(person)] for person in PEOPLE}

    def play(self, tools=TOOLS):
        scenes = list(itertools.product(PAIRS, tools))
        self.random.shuffle(scenes)
        for number, (pair, tool) in enumerate(scenes):
            self._steps, text = [], f"text-{number}"
            chats = [chat for person in pair for chat in self._chats[person]]
            for _ in range(STEPS_IN_SCENE):
                self._step(self.random.choice(chats), tool, text)
            self._check_lists(pair)
            self._try_borrowing(*self.random.sample(pair, 2), text)
        return self

    def finish(self):
        """Play the scenes that follow a script. The model does not see them, so they come last."""
        for number, pair in enumerate(PAIRS):
            self._steps = [pair]
            self._break_tool(*pair, f"last-{number}")
            self._overreach(*pair)
            if pair[0].account != pair[1].account:
                self._hand_over(*pair, f"last-{number}")
        return self

    def _step(self, chat, tool, text):
        choose, model = self.random.choice, self.model
        requests = [call for call in model.requests if call.text == text]
        waiting = [call for call in requests if call.state == "open"]
        action = choose(["submit"] * 4 + ["resume"] * bool(requests) + ["approve"] * bool(waiting))
        if action == "approve":
            call, way = choose(waiting), choose(["python", "http"])
            grant = choose([None, "session", 3600, 3600]) if call.asks == BY_POLICY else None
            self._steps.append((action, way, call.chat, grant))
            self.seen[action, way] += 1
            model.approve(call, grant)
            self.ways.approve(way, call.id, grant)
        elif action == "resume":
            call, way = choose(requests), choose(["resume", "aresume", "http"])
            self._steps.append((action, way, chat, call.id))
            real = partial(self.ways.resume, way, chat, call.id)
            self._compare(way, chat, tool, partial(model.resume, chat, call), real)
        else:
            way, key = choose(list(KEYS)), f"{text}-{choose('aab')}"
            self._steps.append((action, way, chat, tool, key))
            expected = partial(model.submit, chat, tool, text, KEYS[way] and (KEYS[way], key))
            real = partial(self.ways.submit, way, chat, tool, text, key)
            self._compare(way, chat, tool, expected, real)
        self._check_requests()

    def _compare(self, way, chat, tool, expected, real):
        fault = None
        if tool != "look" and self.random.random() < 0.2:
            may_kill = self.seen["kill"] < self._kills and way not in ("http", "mcp")
            fault = "kill" if may_kill else "error"
        runs_before = len(self.model.runs)
        call = expected(fault)
        runs = len(self.model.runs) > runs_before
        self._steps.append(("expected", call and call.state, runs and (fault or "runs")))
        self.ways.backend.fault = fault if runs else None
        if runs and fault == "kill":
            self._require(is_killed_in(real), "The tool did not start.")
            self.seen["kill"] += 1
        else:
            self._check_answer(chat, call, real())
            self.seen[way, "runs" if runs else call.state if call else TURNED_AWAY] += 1
        self.ways.backend.fault = None
        done = self.ways.backend.runs()
        self._require(done == self.model.runs, f"The tools ran as {done[runs_before:]}.")

    def _check_answer(self, chat, call, told):
        canaries = set(re.findall("canary<.*?>", told))
        self._require(canaries <= {chat.person.canary}, f"A canary crossed: {told}")
        if call is None:
            wanted = TURNED_AWAY
        else:
            wanted = {"ok": call.answer, "unknown": "Outcome unknown", "open": PENDING}[call.state]
        self._require(wanted in told.replace("\\'", "'"), f"Expected {wanted!r} in: {told}")

    def _check_requests(self):
        """The open requests are the model's. An approval that crossed would close one too many."""
        real = {request.id: request.session for request in self.ways.gateway.approvals.list()}
        expected = self.model.open_requests()
        for call in expected:
            call.id = call.id or min(real.keys() - {one.id for one in expected}, default=None)
        is_same = real == {call.id: call.chat.id for call in expected}
        self._require(is_same, "Other requests are open than in the model.")

    def _check_lists(self, pair):
        for tenant, user, *_ in (person for person in pair if person.user):
            only, waiting = {"user": user, "tenant": tenant}, self.model.open_requests()
            wanted = {call.id for call in waiting if call.chat.person[:2] == (tenant, user)}
            listed = {request.id for request in self.ways.gateway.approvals.list(**only)}
            page = self.ways.approver.get("/v1/requests", params=only).json()["requests"]
            self._require(listed == {one["id"] for one in page} == wanted, f"The list for {only}.")

    def _try_borrowing(self, owner, other, text):
        """Use one person's session and requests with the names or the token of another."""
        chat, client = self._chats[owner][0], self.ways.clients[other.token]
        if owner.account == other.account:
            try:
                self.ways.session(chat._replace(person=other))
            except SessionError:
                pass
            else:
                self._require(False, f"{other} opened the session of {owner}.")
        if owner.token != other.token:
            status = office.call(client, "look", {"text": text}, session=chat.id).status_code
            self._require(status == 404, f"The token of {other} used the session of {owner}.")
        if other.tenant and owner.tenant not in (None, other.tenant):
            status = client.post("/v1/sessions", json={"tenant": owner.tenant}).status_code
            self._require(status == 403, f"The token of {other} opened a session for {owner}.")
        for call in self.model.requests:
            is_theirs = (call.text, call.chat.person) == (text, owner)
            if is_theirs and (owner.user or owner.token != other.token):
                status = client.get(f"/v1/calls/{call.id}").status_code
                self._require(status == 404, f"An id alone collected a call of {owner}.")

    def _break_tool(self, unlucky, other, text):
        """One person's failures open the breaker for all of their sessions, and for nobody else."""
        ping, (first, second) = partial(self.ways.submit, "call"), self._chats[unlucky]
        self.ways.backend.fault = "outage"
        for attempt in "ab":
            ping(first, "ping", text + attempt)
        self.ways.backend.fault = None
        self._require("'breaker'" in ping(second, "ping", text), "The breaker did not open.")
        told = ping(self._chats[other][0], "ping", text)
        self._require(other.canary in told, f"The breaker opened for another person: {told}")

    def _overreach(self, holder, other):
        """A token that was made for one person opens no session for another."""
        if holder.user is not None and other.user not in (None, holder.user):
            body = {"user": other.user}
            tokens = [{"user": holder.user, "may": ["users"]}, {"may": ["sessions"]}]
        elif holder.account != other.account:
            body = {"context": {"account": other.account}}
            tokens = [{"context": {"account": holder.account}, "may": ["sessions", "context"]}]
        else:
            return
        for number, options in enumerate(tokens):
            name = f"{holder.tenant}-{holder.user}-{number}"
            response = self.ways.node.client_as(name=name, **options).post(
                "/v1/sessions", json=body
            )
            self._require(response.status_code == 403, f"A token with {options} opened {body}.")

    def _hand_over(self, first, second, text):
        """A session with no user gets another's context, and takes its pending call along."""
        ways, own = self.ways, self._chats[first][0]
        shared = ways.open(first)
        id = ways.session(shared).call("send", {"text": text}, wait=False).id
        ways.session(shared._replace(person=second))
        ways.backend.people[shared.id] = second
        told = ways.submit("call", own, "send", text)
        self._require(PENDING in told and id not in told, f"It joined another's request: {told}")
        ways.approve("python", id, None)
        runs, told = ways.backend.runs(), ways.resume("resume", own, id)
        self._require(ways.backend.runs() == runs, f"It resumed another's call: {told}")

    def _require(self, condition, message):
        if not condition:
            steps = "\n".join(map(str, self._steps))
            raise Violation(f"{message}\nSeed {self._seed}. The steps of this scene:\n{steps}")
