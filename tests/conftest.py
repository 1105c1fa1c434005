import os
import signal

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


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: only `make test-all` runs it")
    config.addinivalue_line("markers", "both_stores: runs on SQLite, and again on PostgreSQL")
    config.addinivalue_line("markers", "one_store(kind): runs only on sqlite, or on postgresql")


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
    path = tmp_path_factory.mktemp("state") / "gateway.db"
    monkeypatch.delenv("GATEWAY_KEY_FILE", raising=False)
    monkeypatch.delenv("GATEWAY_KEY", raising=False)
    if getattr(request, "param", None) == "postgresql":
        monkeypatch.setenv("XDG_STATE_HOME", str(path.parent))
        monkeypatch.setenv("GATEWAY_KEY", "5e" * 32)
        path = request.getfixturevalue("postgres").new_store()
    monkeypatch.setenv("GATEWAY_STORE", str(path))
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
