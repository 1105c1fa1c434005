import contextlib
import json
import mmap
import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyseccomp
import pytest

from gateway import SandboxError
from gateway.cli.doctor import doctor
from gateway.sandbox import layout
from gateway.sandbox.syscalls import compile_filters
from tests.sandbox.kit import value_of
from tests.support import records

MIB = 2**20


def read(path: str) -> str:
    return Path(path).read_text()


@pytest.mark.slow
def test_each_limit_holds_and_names_its_line(confined, capsys):
    def allocate() -> None:
        bytearray(300 * MIB)

    def map_shared() -> None:
        memory = mmap.mmap(-1, 200 * MIB)
        for offset in range(0, len(memory), mmap.PAGESIZE):
            memory[offset] = 1
        time.sleep(50)

    def write_much() -> None:
        with tempfile.TemporaryFile() as file:
            file.write(bytes(2 * MIB))

    def start_many() -> None:
        for _ in range(12):
            subprocess.Popen(["sleep", "50"])

    def spin() -> None:
        subprocess.run(["timeout", "50", "sh", "-c", "while :; do :; done"])

    lines = {
        allocate: "memory: 256MiB",
        map_shared: "memory: 256MiB",
        write_much: "file_size: 2MiB",
    }
    session = confined(*lines, start_many, memory="128MiB", file_size="1MiB", processes=5)
    for function, line in (lines | {start_many: "processes: 10"}).items():
        assert session.call(function.__name__, {}).status == "error"
        assert f"`{line}`" in capsys.readouterr().err
    assert "0.2 s of CPU time" in confined(spin, cpu="200ms").call("spin", {}).content


def test_the_operator_sees_the_line_that_would_grant_a_path(confined, tmp_path, capsys, store_path):
    def shrug(path: str) -> None:
        with contextlib.suppress(OSError):
            Path(path).write_text("x")

    def cat(path: str) -> str:
        return subprocess.run(["cat", path], capture_output=True, text=True).stderr

    file = tmp_path / "file"
    file.write_text("canary")
    session = confined(read, shrug, cat)
    for tool, path, advice in (
        ("read", file, f"`read: [{file}]`"),
        ("cat", file, f"`read: [{file}]`"),
        ("shrug", file, f"`write: [{file}]`"),
        ("shrug", tmp_path / "new", f"`write: [{tmp_path}]`"),
    ):
        session.call(tool, {"path": str(path)})
        assert advice in capsys.readouterr().err
        assert str(path) in json.dumps(records("outcome")[-1])
    session.call("read", {"path": str(store_path)})
    said = capsys.readouterr().err
    assert str(store_path) in said
    assert "To allow it" not in said


def test_a_granted_file_that_is_saved_anew_stays_granted(confined, tmp_path):
    file = tmp_path / "file"
    file.write_text("old")
    session = confined(read, read=[str(file)])
    (tmp_path / "draft").write_text("new")
    (tmp_path / "draft").replace(file)
    assert value_of(session.call("read", {"path": str(file)})) == "new"


def test_a_grant_that_becomes_a_link_is_not_followed(confined, tmp_path):
    for name in ("granted", "private"):
        (tmp_path / name).mkdir()
    (tmp_path / "private/file").write_text("canary")
    session = confined(read, read=[str(tmp_path / "granted")])
    (tmp_path / "granted").rename(tmp_path / "moved")
    (tmp_path / "granted").symlink_to(tmp_path / "private")
    result = session.call("read", {"path": str(tmp_path / "granted/file")})
    assert result.status == "denied"
    assert "has become a link" in result.content


def test_a_store_among_the_libraries_stays_hidden(confined, monkeypatch, store_path):
    beside = store_path.with_name("library.txt")
    beside.write_text("library")
    system = layout._system_paths() | {str(store_path.parent)}
    monkeypatch.setattr(layout, "_system_paths", lambda: system)
    session = confined(read)
    assert value_of(session.call("read", {"path": str(beside)})) == "library"
    others = [path for path in store_path.parent.iterdir() if path != beside]
    assert store_path in others
    for path in others:
        assert "PermissionError" in session.call("read", {"path": str(path)}).content


@pytest.mark.parametrize("abi", [0, 2])
def test_a_kernel_that_cannot_confine_is_refused(confined, configure, monkeypatch, abi):
    def variables() -> list:
        return list(os.environ)

    configure(landlock_abi=abi)
    monkeypatch.setenv("UNNAMED", "1")
    with pytest.raises(SandboxError, match=r"Landlock.*confine: false.*sandbox: none"):
        confined(variables)
    assert "UNNAMED" not in value_of(confined(variables, confine=False).call("variables", {}))
    assert "unconfined-process/fresh" in json.dumps(records())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "isolation"),
    [
        ({"landlock_abi": 3}, "landlock-3+seccomp/fresh"),
        ({"landlock_abi": 3, "broker": False}, "landlock-3+seccomp-static/fresh"),
        ({"backend": "nono"}, "nono-landlock/fresh"),
    ],
)
def test_other_back_ends_confine_and_are_named(confined, configure, tmp_path, settings, isolation):
    configure(**settings)
    for name in ("granted", "private"):
        (tmp_path / name).write_text(name)
    session = confined(read, read=[str(tmp_path / "granted")])
    assert value_of(session.call("read", {"path": str(tmp_path / "granted")})) == "granted"
    assert "PermissionError" in session.call("read", {"path": str(tmp_path / "private")}).content
    assert isolation in json.dumps(records())


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"broker": False}, {"backend": "nono"}])
def test_network_grants_need_a_broker(confined, configure, settings):
    configure(**settings)
    with pytest.raises(SandboxError, match="`network` grant, which can't be enforced"):
        confined(read, network=["127.0.0.1:1"])


def test_the_filter_compiles_for_aarch64():
    filters = compile_filters(4, True, pyseccomp.Arch.AARCH64)
    assert pyseccomp.Arch.AARCH64.to_bytes(4, "little") in filters.brokered
    assert (filters.seccomp_number, filters.trapped[203]) == (277, "connect")


@pytest.mark.slow
def test_doctor(capsys, configure):
    doctor(as_json=True)
    report = json.loads(capsys.readouterr().out)
    assert report["confines"]
    assert [name for name, holds in report["enforced"].items() if not holds] == [
        "Seeing whether a file exists, and its size and times",
        "Total disk use, across many files",
    ]
    configure(landlock_abi=0)
    with pytest.raises(SystemExit, match="1"):
        doctor()
    assert "confine: false" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("folder", [sys.prefix, os.path.dirname(layout.GATEWAY_FOLDER)], ids="AB")
def test_no_tool_may_write_the_python_that_starts_its_sandbox(confined, folder):
    with pytest.raises(SandboxError, match="the Python that runs the gateway"):
        confined(read, write=[folder])


@pytest.mark.slow
@pytest.mark.parametrize("key", ["read", "write"])
def test_a_database_names_the_folder_that_its_journal_needs(confined, tmp_path, capsys, key):
    def run(sql: str) -> list:
        with sqlite3.connect(tmp_path / "shop.db") as database:
            return database.execute(sql).fetchall()

    run("CREATE TABLE orders (id)")
    session = confined(run, **{key: [str(tmp_path / "shop.db")]})
    assert session.call("run", {"sql": "SELECT * FROM orders"}).content == "[]"
    assert not capsys.readouterr().err
    session.call("run", {"sql": "INSERT INTO orders VALUES (1)"})
    assert f"`write: [{tmp_path}]`" in capsys.readouterr().err


def test_a_new_file_in_a_folder_that_cannot_be_granted_names_itself(confined, store_path, capsys):
    report = os.path.join(os.path.dirname(store_path), "report.txt")

    def save() -> None:
        Path(report).write_text("x")

    confined(save).call("save", {})
    assert f"`write: [{report}]`" in capsys.readouterr().err


def test_a_warm_worker_says_that_its_file_was_saved_anew(confined, tmp_path, capsys):
    file = tmp_path / "rates.txt"
    file.write_text("old")
    session = confined(read, read=[str(file)], mode="warm")
    (tmp_path / "draft").write_text("new")
    (tmp_path / "draft").replace(file)
    assert "saved anew" in session.call("read", {"path": str(file)}).content
    assert f"`read: [{tmp_path}]`" in capsys.readouterr().err
