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


@pytest.fixture(autouse=True)
def store_path(tmp_path_factory, monkeypatch):
    """Each test has a store of its own, outside any folder that it may grant to a tool."""
    path = tmp_path_factory.mktemp("state") / "gateway.db"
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
