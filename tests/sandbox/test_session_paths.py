"""Grants such as `data/${session.tenant}`: each session's worker reaches only its own folder."""

import contextlib
import os
import shutil
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gateway import Gateway, PolicyError, SandboxError
from gateway.policy import evaluate
from gateway.sandbox import processes
from tests.support import records

OWN = "data/${session.tenant}"
NOTES = []


def files(action: str, path: str = "", text: str = "") -> str:
    """Do one thing to a file."""
    if action == "write":
        Path(path).write_text(text)
    elif action == "link":
        os.symlink(text, path)
    elif action == "chmod":
        os.chmod(path, 0o600)
    elif action == "list":
        return " ".join(os.listdir(path))
    elif action == "note":
        NOTES.append(text)
        return " ".join(NOTES)
    elif action == "read":
        return Path(path).read_text()
    return str(os.getpid())


def second(action: str, path: str = "", text: str = "") -> str:
    """The same, under other grants."""
    return files(action, path, text)


@pytest.fixture
def start(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    with contextlib.ExitStack() as stack:

        def open_gateway(other=None, entry=(), tool=files, **sandbox):
            tools = {"files": {"effect": "read", "sandbox": sandbox, **dict(entry)}}
            if other:
                tools["second"] = {"effect": "read", "sandbox": other}
            policy = {"version": 1, "name": "p", "tools": tools}
            return stack.enter_context(Gateway(policy, tools=[tool, second]))

        yield open_gateway


def do(session, action, path="", text="", tool="files", **options):
    return session.call(tool, {"action": action, "path": path, "text": text}, **options)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["fresh", "warm"])
def test_a_tenant_reaches_only_its_own_folder(start, mode):
    gateway = start(write=[OWN], mode=mode)
    acme, bolt = gateway.session(tenant="acme"), gateway.session(tenant="bolt")
    assert do(acme, "write", "data/acme/a", "canary").ok
    assert do(acme, "chmod", "data/acme/a").ok
    assert do(acme, "read", "data/acme/a").value == "canary"
    assert do(bolt, "link", "data/bolt/link", "../acme/a").ok
    for action, path in [
        ("read", "data/acme/a"),
        ("read", "data/bolt/link"),
        ("write", "data/acme/a"),
        ("chmod", "data/acme/a"),
        ("write", "data/new"),
        ("list", "data/acme"),
        ("list", "data"),
    ]:
        result = do(bolt, action, path)
        assert result.status == "error" and "does not allow" in result.content, (action, path)
    assert Path("data/acme/a").read_text() == "canary"
    assert {stat.S_IMODE(os.stat(path).st_mode) for path in ("data", "data/acme")} == {0o700}
    assert not any(one["grant"] for record in records() for one in record.get("blocked", ()))


@pytest.mark.slow
def test_fixed_grants_near_the_folder_keep_their_own_rights(start):
    Path("data/shared").mkdir(parents=True)
    Path("data/shared/s").write_text("for all")
    session = start(write=[OWN], read=["data/shared"]).session(tenant="acme")
    assert do(session, "read", "data/shared/s").value == "for all"
    assert not do(session, "write", "data/shared/s").ok
    session = start(write=[OWN], read=["data"]).session(tenant="acme")
    assert do(session, "list", "data").ok and do(session, "write", "data/acme/a").ok
    assert not do(session, "write", "data/shared/s").ok


def test_a_read_grant_makes_nothing_and_allows_no_write(start):
    Path("data").mkdir()
    gateway = start(read=["data/${session.tenant}/${session.user}/p-${context.p}"], mode="warm")
    session = gateway.session(tenant="t", user="u@example.com", context={"p": 7})
    folder = "data/t/u@example.com/p-7"
    assert "FileNotFoundError" in do(session, "list", folder).content
    os.makedirs(folder)
    assert do(session, "list", folder).ok
    assert not do(session, "write", f"{folder}/a").ok


@pytest.mark.slow
def test_a_value_that_is_not_one_plain_name_denies_before_anybody_is_asked(start):
    Path("data/shared").mkdir(parents=True)
    gateway = start(
        {"read": ["data/shared"], "write": ["data/exports/${session.tenant}"]},
        {"effect": "irreversible"},
        write=["data/${context.p}"],
    )
    bad = [".", "..", "a/b", "/etc", "a\\b", "", None, " ", "a\nb", "x" * 256, True, 1.5, ["a"]]
    for value in [*bad, ".env", "id_rsa", "shared", "exports"]:
        session = gateway.session(context={"p": value})
        decision, result = session.check("files", {"action": "pid"}), do(session, "pid", wait=False)
        assert (decision.verdict, result.status, result.rule) == ("deny", "denied", "sandbox")
        assert "data/${context.p}" in decision.reason and decision.reason in result.content
        assert records()[-1]["reason"] == decision.reason
    assert not gateway.approvals.list()
    assert sorted(os.listdir("data")) == ["exports", "shared"]


@pytest.mark.slow
@pytest.mark.parametrize("noticed_by_policy", [True, False])
def test_a_planted_link_leads_no_grant_elsewhere(start, monkeypatch, noticed_by_policy):
    gateway = start({"write": [f"{OWN}/out", f"{OWN}/out/new"]}, write=[OWN])
    acme, bolt = gateway.session(tenant="acme"), gateway.session(tenant="bolt")
    assert do(acme, "write", "data/acme/a", "canary").ok
    assert do(bolt, "link", "data/bolt/out", "../acme").ok
    if not noticed_by_policy:  # as when the link appears just after the decision
        monkeypatch.setattr(evaluate.os.path, "realpath", lambda path, **_: os.fspath(path))
    result = do(bolt, "read", "data/bolt/out/a", tool="second")
    assert not result.ok and "canary" not in result.content
    assert ("symbolic link" in result.content) == noticed_by_policy
    assert os.listdir("data/acme") == ["a"]


def test_a_worker_refuses_a_link_that_the_policy_did_not_see(start, monkeypatch):
    Path("data/acme").mkdir(parents=True)
    Path("data/acme/a").write_text("canary")
    os.symlink("acme", "data/bolt")
    session = start(read=[OWN]).session(tenant="bolt")
    monkeypatch.setattr(evaluate.os.path, "realpath", lambda path, **_: os.fspath(path))
    assert "has become a link" in do(session, "read", "data/bolt/a").content


def test_warm_memory_belongs_to_one_folder(start, configure):
    configure(idle_workers=2)
    gateway = start(write=[OWN], mode="warm")

    def note(tenant):
        return do(gateway.session(tenant=tenant), "note", text=tenant)

    assert [note(tenant).value for tenant in "abab"] == ["a", "b", "a a", "b b"]
    assert note("c").content == "c"
    assert note("b").content == "b b b"
    assert "other sessions needed workers" in note("a").content
    shutil.rmtree("data/b")
    assert "its folder was replaced" in note("b").content


@pytest.mark.slow
def test_a_thread_that_setup_starts_is_confined_too(start, tmp_path, monkeypatch):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/pooled_reader.py").write_text(
        "import pathlib\n"
        "from concurrent.futures import ThreadPoolExecutor\n"
        "pool = ThreadPoolExecutor(1)\n"
        "pool.submit(int).result()\n"
        "def files(action: str, path: str, text: str) -> str:\n"
        "    return pool.submit(pathlib.Path(path).read_text).result()\n"
    )
    monkeypatch.syspath_prepend(tmp_path / "code")
    import pooled_reader

    for tenant in ("acme", "bolt"):
        Path("data", tenant).mkdir(parents=True)
        Path("data", tenant, "a").write_text(tenant)
    session = start(tool=pooled_reader.files, read=[OWN]).session(tenant="bolt")
    pooled_reader.pool.shutdown()
    assert do(session, "read", "data/bolt/a").value == "bolt"
    assert "PermissionError" in do(session, "read", "data/acme/a").content


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["fresh", "warm"])
def test_many_tenants_at_once_need_few_processes_and_descriptors(start, configure, mode):
    configure(idle_workers=4)
    gateway = start(write=[OWN], mode=mode)
    before = len(os.listdir("/proc/self/fd"))

    def write(number):
        return do(gateway.session(tenant=f"t{number}"), "write", f"data/t{number}/a").ok

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(write, range(120)))
    assert len(processes.descendants(os.getpid())) < 30
    assert len(os.listdir("/proc/self/fd")) < before + 40


def test_a_grant_and_a_stored_result_are_for_one_folder(start):
    gateway = start(None, {"effect": "irreversible"}, write=["data/${context.p}"])

    def send(project, text, **options):
        session = gateway.session(user="u", context={"p": project})
        return do(session, "pid", text=text, wait=False, **options)

    gateway.approvals.approve(send("one", "a").id, grant=3600, free=["text"])
    assert send("one", "b", call_id="k").ok
    assert send("two", "b", call_id="k").status == "pending"


@pytest.mark.parametrize(
    ("sandbox", "words"),
    [
        ({"write": ["data/${session.id}"]}, "is not a variable here"),
        ({"write": ["data/${session.tenant"]}, "is not a variable here"),
        ({"write": ["data/$session.tenant/${session.user}"]}, "not part of a variable"),
        ({"write": ["data/${session.tenant}/../x"]}, "would leave"),
        ({"write": ["data/${session.tenant}-${session.user}"]}, "two variables"),
        ({"read": ["/${session.tenant}"]}, "covers the store"),
        ({"read": [OWN]}, "does not exist"),
        ({"write": [OWN], "confine": False}, "can't be enforced"),
        ({"network": ["${session.tenant}.example.com"]}, "is not a variable here"),
    ],
)
def test_what_does_not_load(start, sandbox, words):
    with pytest.raises(PolicyError, match=words):
        start(**sandbox)
    assert not os.path.exists("data")


def test_an_mcp_server_can_not_have_a_sessions_folder():
    policy = {"version": 1, "name": "p", "defaults": {"sandbox": {"write": [OWN]}}}
    with pytest.raises(PolicyError, match="All sessions share an MCP server"):
        Gateway(policy | {"sources": [{"mcp": {"command": ["true"]}}]})


def test_a_backend_that_can_not_narrow_a_worker_refuses(start, configure):
    configure(backend="nono")
    with pytest.raises(SandboxError, match="needs Landlock"):
        start(write=[OWN])


def test_the_folder_may_not_hold_imported_code(start, monkeypatch):
    Path("data/acme").mkdir(parents=True)
    monkeypatch.syspath_prepend(os.path.abspath("data/acme"))
    with pytest.raises(SandboxError, match="imports modules"):
        start(write=[OWN])


def test_a_path_rule_can_name_the_same_folder(start):
    rules = [{"require": 'inside(args.path, "data/" + session.tenant)'}]
    session = start(None, {"rules": rules}, write=[OWN]).session(tenant="acme")
    assert do(session, "write", "data/acme/a").ok
    assert do(session, "write", "data/bolt/a").status == "denied"
    with pytest.raises(PolicyError, match="not replaced in an expression"):
        start(None, {"rules": [{"deny": f'inside(args.path, "{OWN}")'}]})


def test_late_output_of_a_warm_worker_does_not_reach_another_session(start):
    def files(action: str, path: str, text: str) -> str:
        def later():
            Path("data/go").read_text()  # a pipe, so this waits for the test
            print("late canary", flush=True)
            Path("data/done").write_text("")

        if action == "start":
            threading.Thread(target=later).start()
        return "done"

    Path("data").mkdir()
    os.mkfifo("data/go")
    os.mkfifo("data/done")
    gateway = start(tool=files, write=["data"], mode="warm")
    assert do(gateway.session(user="a"), "start").ok
    Path("data/go").write_text("")
    Path("data/done").read_text()
    assert do(gateway.session(user="b"), "other").ok
    assert "canary" not in str(records())
