import os

import pytest

from tests.hook.stage import Stage


@pytest.fixture
def stage(tmp_path, monkeypatch):
    """Nothing here sees the user's own Claude Code settings, account or hooks."""
    stage = Stage(tmp_path.resolve())
    for name in list(os.environ):
        if name.startswith(("CLAUDE", "ANTHROPIC", "XDG_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name, value in stage.env.items():
        monkeypatch.setenv(name, value)
    yield stage
    stage.close()
