"""What follows from how each attempt ends: another try, the charge, taint and the model's text."""

import ssl
import urllib.error

import pytest

from gateway import Gateway, ToolError, Transient
from gateway.base.caller import Caller
from gateway.base.running import Blocked, Outcome
from gateway.runtime import memory
from gateway.runtime.messages import ReplayKey
from tests.runtime.scripted import BUDGET, Script, is_tainted, raised, scripted, spent, submit
from tests.support import policy, session_for

DONE = Outcome("returned", "done")
BLOCKED = (Blocked("read /canary", None),)
TRUSTED = {"returns": "trusted"}


class BadCertificate(ssl.SSLCertVerificationError, ConnectionError):
    """As libraries raise it: a failure to connect, which will not pass."""


@pytest.mark.parametrize(
    "outcome",
    [
        raised(ConnectionError(), blocked=BLOCKED),
        raised(BadCertificate()),
        raised(urllib.error.HTTPError("", 501, "Not Implemented", {}, None)),
    ],
    ids=["blocked", "certificate", "501"],
)
def test_a_lasting_failure_is_not_tried_again(outcome):
    script = Script(outcome, DONE)
    assert (scripted(script).session().call("work").status, script.left) == ("error", [DONE])


def test_no_retry_is_waited_for_past_the_deadline(monkeypatch):
    async def no_sleep(caller, seconds):
        pass

    monkeypatch.setattr(Caller, "sleep", no_sleep)
    script = Script(raised(Transient(retry_after=100)), DONE)
    assert (scripted(script).session().call("work").status, script.left) == ("error", [DONE])


@pytest.mark.parametrize("last", [raised(ToolError("No.")), Outcome("returned", "failed")])
def test_spend_is_released_only_if_no_attempt_may_have_worked(last):
    entry = {"spend": {"money": 5}, "failed": "result == 'failed'"}
    gateway = scripted(Script(last, raised(ConnectionError()), last), entry, **BUDGET)
    for charge in (0, 5):
        assert (gateway.session().call("work").status, spent(gateway)) == ("error", charge)


def test_a_call_that_is_cancelled_once_admitted_does_not_start(monkeypatch):
    script, caller = Script(DONE), Caller()
    gateway = scripted(script, {"effect": "write"})
    monkeypatch.setattr(gateway._runtime.store.database, "sync", caller.cancel)
    result = submit(gateway.session(), "work", caller=caller).result
    assert (result.status, result.rule, script.left) == ("denied", "cancelled", [DONE])


def test_after_its_cooldown_the_breaker_lets_one_call_through_at_a_time():
    verdicts = []

    def look(fails: bool = False):
        if fails:
            raise ConnectionError
        verdicts.append(session.check("look").rule)

    session = session_for(look, {"attempts": 1, "breaker": {"failures": 1, "cooldown": "1h"}})
    session.call("look", {"fails": True})
    assert session.call("look").rule == "breaker"
    session._session.runtime.breakers._outages["look"].open_until -= 3600
    assert session.call("look").ok
    assert (verdicts, session.check("look").verdict) == (["breaker"], "allow")


@pytest.mark.parametrize(
    ("outcome", "entry", "is_told"),
    [
        (raised(PermissionError(), blocked=BLOCKED), {}, True),
        (raised(ValueError(), notes=("Its memory was lost.",)), {}, False),
        (Outcome("returned", "done", blocked=BLOCKED), {}, False),
        (Outcome("returned", "done", blocked=BLOCKED), {"rules": [{"withhold": "true"}]}, False),
    ],
    ids=["failed", "not blocked", "worked", "withheld"],
)
def test_when_the_model_is_told_what_the_sandbox_blocked(outcome, entry, is_told):
    content = scripted(Script(outcome), entry).session().call("work").content
    assert ("The sandbox does not allow" in content) == is_told


class TestTaint:
    @pytest.mark.parametrize(
        ("outcome", "entry", "taints"),
        [
            (raised(ToolError("No.")), TRUSTED, False),
            (raised(ToolError("No.")), {}, True),
            (raised(ValueError("Anybody's words.")), TRUSTED, True),
            (Outcome("crashed"), TRUSTED, False),
            (Outcome("crashed", blocked=BLOCKED), TRUSTED, True),
        ],
    )
    def test_a_failure_taints_if_an_outsider_could_have_worded_it(self, outcome, entry, taints):
        session = scripted(Script(outcome), entry).session()
        session.call("work")
        assert is_tainted(session) == taints

    def test_text_that_came_by_no_call(self):
        session = scripted(Script()).session()
        session._session.taint("a search by the provider")
        assert is_tainted(session)

    @pytest.mark.parametrize("why", ["it failed", "its tool is gone"])
    def test_a_stored_result_taints_unless_it_is_a_trusted_tools_success(self, why):
        outcome = raised(ValueError("Anybody's words.")) if why == "it failed" else DONE
        gateway = scripted(Script(outcome), TRUSTED)
        key = ReplayKey("response", "call")
        submit(gateway.session(), "work", key=key)
        if why == "its tool is gone":
            gateway.reload(policy({"probe": gateway.policy.document.data["tools"]["probe"]}))
        other = gateway.session()
        # A read whose tool is gone is refused, so its result can't taint anybody.
        assert submit(other, "work", key=key).replayed == is_tainted(other) == (why == "it failed")

    @pytest.mark.parametrize("doubt", [None, "withheld", "too much was planted"])
    def test_when_a_trusted_tools_finding_is_trusted(self, doubt, monkeypatch):
        def find(text: str = "", more: str = ""):
            return "ann@example.com"

        def send(to: str):
            pass

        withhold = [{"withhold": "true"}] if doubt == "withheld" else []
        tools = {
            "find": {"effect": "write", "rules": withhold, **TRUSTED},
            "send": {"effect": "write", "rules": [{"require": "trusted(args.to)"}]},
        }
        session = Gateway(policy(tools), tools=[find, send]).session()
        session._session.taint("a page")
        if doubt == "too much was planted":
            monkeypatch.setattr(memory, "_MOST_DISTRUSTED", 1)
        session.call("find", {"text": "first", "more": "second"})
        assert (session.check("send", {"to": "ann@example.com"}).verdict == "allow") == (not doubt)


class TestFacts:
    def verdict_after(self, outcome, memo):
        entry = {"effect": "write", "remember": [{"fact": "seen", **memo}]}
        entry["rules"] = [{"deny": "has(args.again) && fact('seen', 'a') != 1"}]
        session = scripted(Script(DONE, outcome), entry).session()
        session.call("work", {"id": "a"})
        session.call("work", {"id": "a"} if memo["key"] == "'a'" else {})
        return session.check("work", {"again": True}).verdict

    def test_a_call_that_may_not_have_worked_sets_no_fact(self):
        assert self.verdict_after(Outcome("crashed"), {"key": "'a'", "value": "1"}) == "deny"

    def test_what_is_kept_once_outlasts_a_call_whose_key_cannot_be_told(self, capsys):
        memo = {"key": "args.id", "value": "1", "once": True}
        assert self.verdict_after(Outcome("crashed"), memo) == "allow"
        assert "can't be remembered" not in capsys.readouterr().err
