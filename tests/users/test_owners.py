"""Nothing crosses between users, and each user gets what is theirs."""

import pytest

from tests.users.checks import IN_RANDOM_SCENES, IN_SCRIPTED_SCENES
from tests.users.run import Run, Violation
from tests.users.ways import KEYS, TURNED_AWAY, deployment

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
SEED = 1


@pytest.fixture
def ways(tmp_path):
    with deployment(tmp_path) as ways:
        yield ways


@pytest.mark.slow
def test_a_short_run(ways):
    assert Run(ways, 0, kills=2).play(["send"]).finish().seen["kill"] == 2


@pytest.mark.slow
@pytest.mark.both_stores
def test_a_full_run(ways, store_path):
    kills = 2 if isinstance(store_path, str) else 12  # PostgreSQL takes seconds to see each death
    seen = Run(ways, SEED, kills).play().finish().seen
    assert seen["kill"] == kills
    for way in KEYS:
        assert seen[way, "runs"] and seen[way, "open"], way
        assert way == "mcp" or seen[way, "ok"], way
    assert any(seen[way, "unknown"] for way in KEYS)
    assert all(seen[way, TURNED_AWAY] for way in ("resume", "aresume", "http"))
    assert seen["approve", "python"] and seen["approve", "http"]


def name_of(check):
    return "+".join(f"{part.function.rpartition('.')[2]}.{part.name}" for part in check)


@pytest.mark.slow
@pytest.mark.parametrize("check", IN_RANDOM_SCENES + IN_SCRIPTED_SCENES, ids=name_of)
def test_the_run_fails_without_a_check(ways, check, monkeypatch):
    run = Run(ways, SEED, kills=0)  # it takes the same steps as the full run, which passes
    scenes = run.play if check in IN_RANDOM_SCENES else run.finish
    for part in check:
        part.apply(monkeypatch)
    with pytest.raises(Violation) as noticed:
        scenes()
    print(str(noticed.value).partition("\n")[0])  # `pytest -rP` shows how each was noticed
