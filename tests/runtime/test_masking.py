"""Each place where text from outside is masked on its way to the model, the log or the operator."""

import json
from dataclasses import replace
from typing import Annotated

import pytest
from pydantic import AfterValidator

from gateway.base import diagnostics
from gateway.base.running import Blocked, Outcome, Reply
from tests.runtime.scripted import Script, raised, scripted
from tests.support import echo, records, reply, session_for

SECRET = "plum-and-pear"  # by its look, no secret: only a masker that knows it will hide it
DONE = Outcome("returned", "done")


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setenv("FRUIT", SECRET)
    holder = {"holder": {"effect": "read", "sandbox": {"env": ["FRUIT"]}}}
    return lambda *outcomes, **entry: scripted(Script(*outcomes), entry, holder)


def assert_masked(*shown):
    text = json.dumps([records(), *shown])
    assert SECRET not in text and "[masked]" in text


@pytest.mark.parametrize(
    "outcomes",
    [
        [raised(ConnectionError(SECRET)), DONE],
        [raised(PermissionError(), blocked=(Blocked(f"read /{SECRET}", None),))],
        [Outcome("returned", "done", notes=(f"It lost {SECRET}.",))],
        [Outcome("returned", {}, reply=Reply(f"It is {SECRET}.", None))],
    ],
    ids=["earlier attempt", "blocked", "note", "envelope"],
)
def test_all_that_an_attempt_leaves(start, outcomes, monkeypatch):
    warnings = []  # as they are handed over, since the operator's log masks granted secrets again
    monkeypatch.setattr(diagnostics, "warning", lambda *_, **fields: warnings.append(fields))
    assert_masked(start(*outcomes).session().call("work").content, warnings)


@pytest.mark.parametrize("kind", ["deny", "ask"])
def test_a_rules_reason(start, kind):
    session = start(rules=[{kind: "true", "reason": f"Not {SECRET}."}]).session()
    assert_masked(session.call("work", wait=False).content)


def test_an_edit_that_the_model_is_told_of(start):
    gateway = start(DONE, effect="irreversible")
    id = gateway.session().call("work", wait=False).id
    gateway.approvals.approve(id, args={"text": SECRET})
    assert_masked(gateway.session().resume(id).content)


def test_arguments_that_cannot_be_parsed(start):
    start().session().call("work", f"{{{SECRET}")
    assert_masked()


def test_the_folder_of_a_hooked_call(start):
    session = start(DONE).session()
    session._session.identity = replace(session._session.identity, folder=f"/{SECRET}")
    session.call("work")
    assert_masked()


def test_a_providers_reason_to_stop(start):
    start().session().handle(reply(stop=SECRET))
    assert_masked()


def test_repairs_and_the_arguments_as_they_were_sent():
    def log_in(
        password: Annotated[str, AfterValidator(lambda _: "hashed")], counts: dict[str, int]
    ):
        pass

    assert session_for(log_in).call("log_in", {"password": SECRET, "counts": {SECRET: "1"}}).ok
    (decision,) = records("decision")
    assert decision["repairs"] == ["counts.[masked]: string read as integer"]
    assert decision["sent"]["password"] == "[masked]"


@pytest.mark.parametrize(("count", "status"), [(1, "denied"), ("many", "invalid")])
def test_a_secret_argument_is_known_in_the_record_of_a_refusal(count, status):
    tool = echo({"properties": {"password": {"type": "string"}, "count": {"type": "integer"}}})
    session = session_for(tool, {"rules": [{"deny": "true"}]})
    assert (
        session.call("echo", {"password": SECRET, "count": count}, call_id=SECRET).status == status
    )
    assert_masked()
