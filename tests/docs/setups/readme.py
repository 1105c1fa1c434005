from tests.adapters.loopback import calls, says
from tests.docs.hooks import after, before
from tests.support import logged_calls


@before("session.handle(response)")
def script(reader):
    reader.model.play(
        calls(("get_order", {"order_id": "A7"}), ("refund", {"order_id": "A7", "amount": 900})),
        calls(("refund", {"order_id": "A7", "amount": 25})),
        says("Refunded 25."),
    )


@after("session.handle(response)")
def five_lines_guard_the_loop(reader):
    assert sum(line.startswith("+") for line in reader.example.text.splitlines()) <= 5
    assert reader.output == "Refunded 25.\n"
    assert (reader.folder / "data/refunds.txt").read_text() == "A7 25.0"
    logged = logged_calls()
    assert [call["status"] for call in logged] == ["ok", "denied", "ok"]
    assert logged[0]["result"]["city"] == "臺北市"
    assert "landlock" in logged[2]["isolation"]
