import json

from tests.audit.shop import audit, listed, sql


def test_list_gives_one_object_a_call_oldest_first(day):
    calls = listed()
    assert [call["id"] for call in calls[:5]] == [result.id for result in day.values()]
    assert [call["status"] for call in calls] == ["ok", "ok", "denied", "ok", "unknown", "error"]
    assert all(call.keys() >= {"id", "time", "session", "tool", "args", "rule"} for call in calls)
    assert [call["status"] for call in listed("--last", 2)] == ["unknown", "error"]


def test_list_names_a_misspelt_status(day):
    result = audit("list", "--status", "denyed")
    assert result.exit_code == 2
    assert "Did you mean `denied`?" in result.stderr


def test_show_tells_who_allowed_what(day):
    story = audit("show", day["edited"].id[-8:]).stdout
    steps = ["Put to a person", '"amount": 300', "supervisor", '"amount": 150', "refunded"]
    places = [story.index(step) for step in steps]
    assert places == sorted(places)
    told = json.loads(audit("show", day["repaired"].id, "--json").stdout)
    assert (told["sent"]["amount"], told["args"]["amount"], told["rule"]) == ("25", 25, "small")
    assert audit("show", "ffffffff").exit_code == 1


def test_verify_names_the_first_bad_record(day, store_path):
    assert audit("verify").exit_code == 0
    sql(store_path, "UPDATE records SET body = replace(body, 'A7', 'B7')")
    result = audit("verify")
    assert result.exit_code == 1
    assert "Record 2 of chain" in result.stdout
