import pytest

from tests.frameworks import scenario
from tests.frameworks.agents_of import text_of
from tests.support import logged_calls

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", scenario.DRIVERS)
def test_every_way_in_gives_the_same_statuses_and_records(name, tmp_path, server):
    play, cannot = scenario.DRIVERS[name]
    folder, canary = tmp_path / "marks", tmp_path / "canary"
    folder.mkdir()
    canary.write_text("not for the model")
    turns = [
        [call._replace(id=f"call_{number}_{place}") for place, call in enumerate(turn)]
        for number, (case, turn) in enumerate(scenario.cases(folder, canary).items())
        if case not in cannot
    ]
    stage = scenario.Stage(folder, turns, server)
    try:
        told = play(stage)
    finally:
        for gateway in stage.gateways:
            gateway.close()

    expected = [call for turn in turns for call in turn]
    logged = logged_calls()
    assert len(logged) == len(expected)
    for call in expected:
        [record] = [one for one in logged if (one["tool"], one["args"]) == (call.tool, call.args)]
        assert (record["status"], record["rule"]) == (call.status, call.rule), record
        assert bool(record.get("approver")) == (call.rule == "effect: irreversible")
        paid = call.tool == "refund" and call.status == "ok"
        assert record.get("spend") == ({"refunds": str(call.args["amount"])} if paid else None)
        if "confined" not in cannot and call.status in ("ok", "error", "timeout"):
            assert record["isolation"] != "none"
        assert call.told in text_of(told[call.id])
    assert (folder / "refunds").read_text().split() == ["200", "90", "5"]
