"""The chat back end runs as printed, and two users called `ann`, in two tenants, use it."""

import contextlib
import json
import os
import uuid

import httpx

from tests.adapters.loopback import calls, says
from tests.docs.hooks import after, instead
from tests.docs.pages import examples
from tests.support import cli, eventually, logged_calls

ACCOUNTS = """
import os
from typing import Annotated, NamedTuple

from fastapi import Header, Response


class User(NamedTuple):
    tenant: str
    id: str


def signed_in(who: Annotated[str, Header()], response: Response):
    response.headers["worker"] = str(os.getpid())
    return User(*who.split("/"))
"""
ANN, NAMESAKE, COLLEAGUE = "acme/ann", "globex/ann", "acme/bob"
CANARY = "Acme's plan is to buy Globex."


def prepare(reader):
    reader.write("accounts.py", ACCOUNTS)
    reader.port = reader.swap_port(8000)
    reader.model.play(obey)
    # On a busy machine, uvicorn must neither replace a worker nor close an idle connection.
    os.environ["UVICORN_TIMEOUT_WORKER_HEALTHCHECK"] = "300"
    os.environ["UVICORN_TIMEOUT_KEEP_ALIVE"] = "300"


def obey(request):
    """A model that makes the call in the prompt, and then repeats the call's result.

    Like a cache, it gives the same ids to everybody who sends the same prompt.
    """
    content = request["messages"][-1]["content"]
    if isinstance(content, list):
        costly = "costly" in str(content[0]["content"])
        return says(str(content[0]["content"]), usage=(2_000_000 if costly else 100, 20))
    id = uuid.uuid5(uuid.NAMESPACE_OID, content).hex
    return calls((*json.loads(content), f"toolu_{id}"), fields={"id": f"msg_{id}"})


@instead("# app.py")
def the_application_is_short(reader):
    reader.write("app.py", reader.example.text)
    files = [one.text for one in examples("docs/users.md") if one.text.startswith("# ")]
    assert len(files) == 3 and sum(len(text.splitlines()) for text in files) < 120


def connect_to_both_workers(reader):
    """Return a client for each worker. A client keeps its one connection, and so its worker."""
    clients = {}

    def try_one():
        options = {"timeout": 60, "limits": httpx.Limits(keepalive_expiry=None)}
        client = httpx.Client(base_url=f"http://127.0.0.1:{reader.port}", **options)
        reader.stack.callback(client.close)
        with contextlib.suppress(httpx.ConnectError):
            worker = client.get("/approvals", headers={"who": ANN}).headers["worker"]
            if clients.setdefault(worker, client) is not client:
                client.close()
        return len(clients) == 2

    eventually(try_one)
    return clients.values()


def chat(client, who, tool, messages=(), **args):
    """Yield the events of one turn. Everybody names the same chat."""
    body = {"prompt": json.dumps([tool, args]), "messages": messages}
    path = f"/chats/{uuid.UUID(int=1)}"
    with client.stream("POST", path, json=body, headers={"who": who}) as response:
        assert response.headers["content-type"].startswith("text/event-stream"), response.read()
        for line in response.iter_lines():
            if line.startswith("data: "):
                yield json.loads(line.removeprefix("data: "))


def question(events):
    assert next(events)["status"] == "started"
    return next(events)["approval"]


def ending(events):
    """Return the call's last status, and what the model then said."""
    events = list(events)
    assert "messages" in events[-1]
    statuses = [event["status"] for event in events if "status" in event]
    return statuses[-1], "".join(event.get("text", "") for event in events)


def waiting(client, who):
    return client.get("/approvals", headers={"who": who}).json()


def answer(client, who, card, approved=True):
    path = f"/approvals/{card['id']}"
    return client.post(path, json={"approved": approved}, headers={"who": who}).status_code


def save(streaming, answering, who, approved=True, **args):
    events = chat(streaming, who, "save_note", **args)
    assert answer(answering, who, question(events), approved) == 204
    return ending(events)[0]


@after("uvicorn app:app")
def users_share_the_back_end_and_nothing_else(reader):
    one, other = connect_to_both_workers(reader)
    only_its_own_user_sees_and_approves_a_call(one, other)
    assert (reader.folder / "notes/acme/plan").read_text() == CANARY
    files_stay_within_a_tenant(one, other)
    assert os.listdir(reader.folder / "notes/acme") == ["plan"]
    each_user_has_budgets_that_span_the_workers(one, other)
    leaving_withdraws_the_request(one, other)
    an_erased_users_chat_has_ended(one)
    saved = [call for call in logged_calls() if call.get("approver") and call["status"] == "ok"]
    approvers = [f"{call['tenant']}/{call['approver']}" for call in saved]
    assert approvers == [ANN, ANN, NAMESAKE, COLLEAGUE]


def only_its_own_user_sees_and_approves_a_call(one, other):
    events = chat(one, ANN, "save_note", name="plan", text=CANARY)
    card = question(events)
    assert card["args"]["text"] == CANARY and waiting(other, ANN) == [card]
    for who in (NAMESAKE, COLLEAGUE):
        assert waiting(other, who) == []
        assert answer(other, who, card) == answer(other, who, card, approved=False) == 404
    assert answer(other, ANN, card) == 204
    assert ending(events) == ("ok", "Saved.")
    assert answer(one, ANN, card) == 404


def files_stay_within_a_tenant(one, other):
    events = list(chat(other, ANN, "read_note", name="plan"))
    assert ending(events) == ("ok", CANARY)
    history = events[-1]["messages"]
    later = list(chat(one, ANN, "read_note", history, name="./plan"))[-1]["messages"]
    assert later[:4] == history and len(later) == 8
    assert ending(chat(one, COLLEAGUE, "read_note", name="plan")) == ("ok", CANARY)
    status, said = ending(chat(one, NAMESAKE, "read_note", name="plan"))
    assert status == "error" and CANARY not in said
    assert save(one, other, NAMESAKE, name="../acme/planted", text="x") != "ok"
    status, said = ending(chat(other, NAMESAKE, "read_note", name="../acme/plan"))
    assert status == "error" and "PermissionError" in said


def each_user_has_budgets_that_span_the_workers(one, other):
    assert save(other, one, ANN, approved=False, name="list", text="Tea.") == "rejected"
    assert save(other, one, ANN, name="list", text="Milk.") == "ok"
    assert ending(chat(one, ANN, "save_note", name="list", text="Eggs."))[0] == "over_budget"
    assert save(one, other, NAMESAKE, name="list", text="Eggs.") == "ok"
    assert save(one, other, COLLEAGUE, name="list", text="Eggs.") == "ok"

    list(chat(one, ANN, "read_note", name="costly"))
    (stop,) = chat(other, ANN, "read_note", name="list")
    assert stop["limit"] == "budgets.model_usd"
    assert ending(chat(one, NAMESAKE, "read_note", name="list")) == ("ok", "Eggs.")


def leaving_withdraws_the_request(one, other):
    events = chat(one, COLLEAGUE, "save_note", name="draft", text="Later.")
    assert [question(events)] == waiting(other, COLLEAGUE)
    events.close()
    eventually(lambda: not waiting(other, COLLEAGUE))


def an_erased_users_chat_has_ended(client):
    assert ending(chat(client, "acme/cy", "read_note", name="plan"))[0] == "ok"
    cli("audit", "erase", "cy", "--tenant", "acme", "--yes")
    path = f"/chats/{uuid.UUID(int=1)}"
    assert client.post(path, json={"prompt": "Hi"}, headers={"who": "acme/cy"}).status_code == 410
