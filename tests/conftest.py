import gc
import inspect
import os
import signal
import tempfile
import time
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Hypothesis also draws on the literals of imported modules, which differ from worker to worker.
providers._get_local_constants = lambda: providers._local_constants

# A background job or nohup ignores these, and the programs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
for number in (signal.SIGHUP, signal.SIGQUIT, signal.SIGTERM):
    if signal.getsignal(number) is signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


# A test is slow if it uses one of these fixtures, or if its own code uses one of these names.
# They stand for PostgreSQL, Chromium, a real terminal and the MCP programs that need Node.
SLOW_PARTS = {
    "postgres",
    "browser",
    "sync_playwright",
    "pexpect",
    "Terminal",
    "on_terminal",
    "require",
}


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imported SDKs are millions of objects that never die. Spare the collector all of them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_itemcollected(item):
    if not SLOW_PARTS.isdisjoint(_parts_of(item)):
        item.add_marker(pytest.mark.slow)


def _parts_of(item):
    """Yield the names of a test's fixtures, and the globals that it and its fixtures use."""
    yield from item.fixturenames
    if hasattr(item, "callspec") and item.callspec.params.get("store_path") == "postgresql":
        yield "postgres"
    fixtures = [found[-1].func for found in item._fixtureinfo.name2fixturedefs.values()]
    for function in map(inspect.unwrap, (item.function, *fixtures)):
        yield from filter(function.__globals__.__contains__, function.__code__.co_names)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    """No test runs across midnight UTC, when budgets per day and per month start afresh."""
    longest = 180 if item.get_closest_marker("slow") else 30
    if (left := -time.time() % 86400) < longest:
        time.sleep(left + 0.1)
    return (yield)


def pytest_generate_tests(metafunc):
    if only := metafunc.definition.get_closest_marker("one_store"):
        metafunc.parametrize("store_path", only.args, indirect=True)
    elif metafunc.definition.get_closest_marker("both_stores"):
        metafunc.parametrize("store_path", ["sqlite", "postgresql"], indirect=True)


@pytest.fixture(scope="session")
def postgres():
    from tests.store import server

    if not server.programs():
        pytest.skip("needs PostgreSQL's server: apt install postgresql")
    with server.Server(fsync="off") as running:  # no test cuts the power
        yield running


@pytest.fixture(autouse=True)
def store_path(request, tmp_path_factory, monkeypatch):
    """Each test has a store of its own, outside any folder that it may grant to a tool."""
    # `mktemp` would list every earlier test's folder to find the next number.
    path = Path(tempfile.mkdtemp(prefix="state", dir=tmp_path_factory.getbasetemp()), "gateway.db")
    monkeypatch.delenv("GATEWAY_KEY_FILE", raising=False)
    monkeypatch.delenv("GATEWAY_KEY", raising=False)
    if getattr(request, "param", None) == "postgresql":
        monkeypatch.setenv("XDG_STATE_HOME", str(path.parent))
        monkeypatch.setenv("GATEWAY_KEY", "5e" * 32)
        path = request.getfixturevalue("postgres").new_store()
    monkeypatch.setenv("GATEWAY_STORE", str(path))
    monkeypatch.delenv("GATEWAY_LOG", raising=False)
    monkeypatch.setenv("ANTHROPIC_OPEN_TELEMETRY", "false")
    for name in ("ANTHROPIC", "OPENAI"):
        monkeypatch.delenv(f"{name}_API_KEY", raising=False)
        monkeypatch.delenv(f"{name}_BASE_URL", raising=False)
    return path


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """With FAIL_ON_SKIP set, as in CI, a missing program is a failure."""
    report = yield
    if report.skipped and os.environ.get("FAIL_ON_SKIP"):
        report.outcome = "failed"
        report.longrepr = f"Skipped, but FAIL_ON_SKIP is set: {report.longrepr}"
    return report


pytest_make_collect_report = pytest_runtest_makereport
