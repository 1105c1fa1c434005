"""The pages as a browser without scripts gets them."""

import html
import re
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway import Gateway
from gateway.server.web import values
from gateway.store.log import new_id
from tests.approval.prompting import request
from tests.web.office import POLICY, TOOLS, hidden_fields

SECRET = "hunter2-hunter2"


def listed(page):
    return re.findall(r'href="[^"]*/calls/([0-9a-f]+)"', page.text)


def link(page, label):
    found = re.search(rf'href="([^"]*)">{label}<', page.text)
    return found and html.unescape(found[1])


@pytest.mark.both_stores
def test_two_people_approve_what_the_first_edited(office):
    id = office.ask("transfer", account="DE89", amount=900)
    lead, controller = office.person(), office.person("controller")
    as_first_seen = controller.form(id)
    lead.answer(id, "edit", **{"value-0": "DE89", "value-1": "400", "omit-2": "on", "value-2": ""})
    assert "You have approved this" in lead.get(f"/calls/{id}").text
    assert lead.answer(id).status_code == 409

    late = controller.answer(id, "reject", as_first_seen, reason="Keep <this>")
    assert late.status_code == 409 and "Keep &lt;this&gt;" in late.text
    assert "edited by lead" in late.text and office.finish(id).status == "pending"
    controller.answer(id, form=hidden_fields(late.text))
    assert office.finish(id).value == "Sent 400."
    assert "Sent 400." in lead.get(f"/calls/{id}").text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "fault"),
    [
        ({"value-1": "5000"}, "That is too much."),
        ({"value-1": "600"}, "refunds"),
        ({"value-1": "4,0"}, "must be JSON"),
        ({"value-1": "40", "more": "[]"}, "JSON object"),
        ({"value-1": "40", "more": '{"amount": 1}'}, "given twice"),
        ({"value-1": "40", "omit-1": "on"}, "would be refused"),
    ],
)
def test_a_bad_edit_is_handed_back_and_the_request_stays_open(office, fields, fault):
    id = office.ask()
    page = office.person().answer(id, "edit", **{"value-0": "B\u202e8"}, **fields)
    assert page.status_code == 422 and fault in page.text and office.approvals.is_open(id)
    assert "\nB\u202e8</textarea>" in page.text and f"\n{fields['value-1']}</" in page.text


@given(
    st.dictionaries(
        st.text(max_size=5),
        st.recursive(
            st.text('a \n\r\t\\"<\u202eé', max_size=8) | st.integers() | st.none() | st.booleans(),
            lambda inner: st.lists(inner, max_size=3),
            max_leaves=4,
        ),
        max_size=4,
    )
)
def test_a_form_that_is_left_alone_changes_nothing(args):
    asked = request(args=args)
    form = {f"value-{field.key}": field.text for field in values.fields(asked)}
    assert not any("\r" in text for text in form.values())
    assert values.edited(asked, form) == args


def test_each_sees_no_more_than_their_part_needs(office):
    read = office.call("get_order", order_id="A7").id
    id = office.ask("transfer", account="DE89", amount=900, api_key=SECRET)
    lead, intern, auditor = office.person(), office.person("intern"), office.person("a", "auditor")
    assert SECRET in lead.get(f"/calls/{id}").text
    assert (listed(lead.get()), listed(intern.get())) == ([id], [])
    for path in (f"/calls/{id}", f"/calls/{id}/edit", "/log"):
        assert SECRET not in auditor.get(path).text + intern.get(path).text
    assert "[masked]" in auditor.get(f"/calls/{id}").text
    assert intern.get(f"/calls/{id}").status_code == lead.get(f"/calls/{read}").status_code == 404
    assert lead.get("/log").status_code == lead.get("/totals").status_code == 403
    for person, status in ((intern, 404), (auditor, 403)):
        form = lead.form(id) | hidden_fields(person.get("/budgets").text)
        assert person.answer(id, "reject", form).status_code == status
    lead.answer(id, "reject", reason=f"Not with {SECRET}.")
    assert office.finish(id).status == "rejected"
    assert SECRET not in lead.get(f"/calls/{id}").text


def test_a_request_for_another_gateways_tool_keeps_its_own_approvers(office):
    def deploy(target: str):
        return target

    tools = {"deploy": {"effect": "irreversible", "approval": {"approvers": ["lead"]}}}
    with Gateway(POLICY | {"tools": tools, "budgets": {}}, tools=[deploy]) as other:
        id = (session := other.session()).call("deploy", {"target": "live"}, wait=False).id
        lead = office.person()
        assert (listed(lead.get()), listed(office.person("intern").get())) == ([id], [])
        lead.answer(id, "edit", **{"value-0": "staging"})
        assert session.resume(id).value == "staging"
    assert "staging" in lead.get(f"/calls/{id}").text


def test_another_policy_in_the_store_is_out_of_sight(office):
    lead, auditor = office.person(), office.person("a", "auditor")
    with Gateway(POLICY | {"name": "other"}, tools=TOOLS) as other:
        other.session().call("refund", {"order_id": "B1", "amount": 33})
        id = other.session().call("refund", {"order_id": "B2", "amount": 77}, wait=False).id
    assert listed(lead.get()) == listed(auditor.get("/log")) == []
    assert lead.get(f"/calls/{id}").status_code == auditor.get(f"/calls/{id}").status_code == 404
    assert "<b>500</b> left" in lead.get("/budgets").text
    assert "Calls</span><b>0<" in auditor.get("/totals").text
    office.call("refund", order_id="A1", amount=20)
    assert "<b>480</b> left" in lead.get("/budgets").text
    assert "Calls</span><b>1<" in auditor.get("/totals").text


@pytest.mark.both_stores
def test_paging_through_the_log_misses_and_repeats_nothing(office, monkeypatch):
    monkeypatch.setattr("gateway.server.web.reports.CALLS_PER_PAGE", 7)
    ids, auditor = [], office.person("a", "auditor")
    for number in range(40):
        ids.append(new_id())
        # Some at one moment, and the first two from before the clock was set back.
        time = f"2027-01-01T10:{59 if number < 2 else number // 3:02}:00.000000+00:00"
        fields = {"policy": "shop", "tool": "t", "verdict": "deny", "status": "denied"}
        with monkeypatch.context() as then, office.store.transaction():
            then.setattr("gateway.store.log.timestamp", lambda _, time=time: time)
            office.store.log.append("decision", ids[-1], fields | {"args": "odd" * (number % 2)})
    for query, expected in [("", ids), ("?text=ODD&status=denied", ids[1::2])]:
        seen, address = [], f"{auditor.home}/log{query}"
        while address:
            page = auditor.client.get(address)
            seen, address = seen + listed(page), link(page, "Older")
        assert sorted(seen) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "query", ["since=soon", "status=okay", "before=x", "text=%00", "until=0001-01-01T00:00%2B09:00"]
)
def test_a_bad_search_says_what_is_wrong(office, query):
    page = office.person("a", "auditor").get(f"/log?{query}")
    assert page.status_code == 400 and 'class="fault"' in page.text


def test_a_long_inbox_reads_one_page_of_requests_and_none_on_the_event_loop(office, monkeypatch):
    ids, lead = [office.ask("publish", text=str(n)) for n in range(60)], office.person()
    lead.get()
    read, find = [], office.store.requests.find
    loop = next(
        one for one in threading.enumerate() if getattr(one, "_target", 0) == office.node.node.run
    )
    monkeypatch.setattr(
        office.store.requests,
        "find",
        lambda id: read.append(threading.current_thread()) or find(id),
    )
    first = lead.get()
    assert len(read) == 25 and loop not in read and "60 waiting" in first.text
    second = lead.client.get(link(first, "Newer"))
    assert listed(first) + listed(second) + listed(lead.client.get(link(second, "Newer"))) == ids
