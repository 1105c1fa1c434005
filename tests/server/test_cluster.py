import pytest

from tests.server.cluster_run import cluster_run
from tests.store.server import programs


@pytest.mark.slow
@pytest.mark.skipif(not programs(), reason="needs PostgreSQL's server: apt install postgresql")
def test_a_short_run_with_a_killed_node_and_a_crashed_database(tmp_path, monkeypatch):
    monkeypatch.setenv("GATEWAY_KEY", "")  # so that what the run sets is undone
    figures = cluster_run(tmp_path, 800)
    assert figures["results"]["ok"] > 500 and figures["results"]["over_budget"]
