"""A session's user and tenant, in tests, `explain` and `replay`."""

import contextlib
import shutil

from gateway import Gateway
from gateway.store import Store
from gateway.workbench.dry import HostInputs
from gateway.workbench.replay import Replay
from gateway.workbench.replay_log import PolicyLog
from gateway.workbench.replay_setup import replay_setup
from tests.store.v1 import make
from tests.support import ROOT, policy, reply
from tests.workbench.bench import bench as bench

MAIL = """
approval: {user: only}
tools:
  send_mail:
    effect: irreversible
    sandbox: none
    timeout: none
    rules: [{id: own, require: 'args.to == session.user + "@" + session.tenant'}]
tests:
  - {user_id: ann, tenant: acme, call: send_mail, args: {to: bo@acme}, expect: deny, rule: own}
  - name: approved
    user_id: ann
    tenant: acme
    steps:
      - {call: send_mail, args: {to: ann@acme}, approve: true, expect: ok}
      - {call: send_mail, args: {to: ann@acme}, approve: false, expect: rejected}
"""


def test_a_policys_tests_and_explain_take_a_user_and_a_tenant(bench):
    path = bench.policy(MAIL)
    assert bench.run("test", path, "--strict").code == 0
    explain = ("explain", path, "send_mail", '{"to": "bo@acme"}')
    out = bench.run(*explain, "--user-id", "bo", "--tenant", "acme").out
    assert "for the user bo." in out and "with no deadline" in out
    assert 'session.user = "ann"' in bench.run(*explain, "--after", "approved").out


def send(to: str):
    return "Sent."


def findings(rules, store=None, tools=(send,)):
    with contextlib.closing(Store(store, create=False)) as source, source.snapshot() as snapshot:
        log = PolicyLog(source, snapshot, rules["name"])
        with replay_setup(rules, log, HostInputs(tools)) as setup:
            return list(Replay(setup).findings())


def test_replay_takes_each_calls_user_from_the_log():
    rules = policy({"send": {"effect": "irreversible"}})
    with Gateway(rules, tools=[send]) as gateway:

        def call(user, to):
            return gateway.session(user=user, tenant="acme").call("send", {"to": to}, wait=False)

        gateway.approvals.approve(call("ann", "a").id, grant=600, free=["to"])
        assert [call(user, "b").status for user in ("ann", "bo")] == ["ok", "pending"]
    assert findings(rules) == []
    rules["tools"]["send"]["rules"] = [{"deny": 'session.user + session.tenant == "boacme"'}]
    assert [(one.was, one.now) for one in findings(rules)] == [("ask", "deny")]


def test_replay_keeps_the_question_about_a_possible_repeat():
    rules, asked = policy({"send": {"effect": "write"}}), []
    response = reply(("send", {"to": "a"}))
    with Gateway(rules, tools=[send], approver=lambda one: not asked.append(one.rule)) as gateway:
        for customer in ("ann", "bo"):
            gateway.session(context={"customer": customer}).handle(response)
    assert (asked, findings(rules)) == (["possible repeat"], [])


def test_a_store_at_format_1_is_replayed_and_left_as_it_is(tmp_path):
    for file in (ROOT / "tests/store/v1").glob("gateway.db*"):
        shutil.copy(file, tmp_path / file.name.replace("gateway", "old"))
        (tmp_path / file.name.replace("gateway", "old")).chmod(0o600)
    store, tools = tmp_path / "old.db", make.tools([])
    before = store.read_bytes()
    assert findings(make.POLICY, store, tools) == []
    closed = {"effect": "write", "rules": [{"deny": 'fact("order", args.id).open'}]}
    stricter = make.POLICY | {"tools": make.POLICY["tools"] | {"cancel": closed}}
    assert [(one.tool, one.now) for one in findings(stricter, store, tools)] == [("cancel", "deny")]
    assert store.read_bytes() == before
