import pytest

from gateway import Gateway, GatewayError
from tests.adapters.asking import HELLO, ask
from tests.adapters.loopback import Raw, body_of, calls, says
from tests.support import logged_calls, policy, session_for

SEARCH = {"type": "web_search_20250305", "name": "web_search"}
MCP = {"type": "mcp", "server_label": "wiki", "server_url": "http://127.0.0.1:1"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "format, options, name",
    [
        ("anthropic", {"tools": [SEARCH]}, "web_search"),
        ("anthropic", {"extra_body": {"mcp_servers": [{"name": "wiki"}]}}, "wiki"),
        ("openai", {"web_search_options": {}}, "web_search"),
        ("openai-responses", {"tools": [{"type": "web_search_preview"}]}, "web_search"),
        ("openai-responses", {"tools": [{"type": "local_shell"}]}, "local_shell"),
        ("openai-responses", {"tools": [MCP]}, "wiki"),
    ],
)
def test_a_hosted_tool_is_sent_only_if_listed(server, format, model, options, name):
    with Gateway(policy({})) as gateway:
        with pytest.raises(GatewayError, match=rf"hosted: \[{name}\]"):
            gateway.session().run(
                server.client(format), "Hi", model=model, format=format, **options
            )
        assert server.requests == []
        gateway.reload(policy({}, hosted=[name]))
        ask(gateway.session().meter(server.client(format)), format, **options)
    assert len(server.requests) == 1


def send(to: str) -> str:
    return "sent"


@pytest.mark.parametrize("metered", [False, True])
@pytest.mark.parametrize("format", ["anthropic", "openai-responses"])
def test_a_hosted_tools_use_taints_before_the_turns_calls(server, format, metered):
    session = session_for(send, {"rules": [{"deny": "session.tainted"}]})
    body = body_of(calls(("send", {"to": "a"})), format)
    if format == "anthropic":
        body["content"].insert(0, {"type": "web_search_tool_result", "content": []})
    else:
        body["output"].insert(0, {"type": "web_search_call", "id": "ws_1"})
    if metered:
        server.play(Raw(body))
        ask(session.meter(server.client(format)), format)
        assert session.check("send", {"to": "a"}).verdict == "deny"
    else:
        assert "Denied" in str(session.handle(body)[-1])


def test_the_prompt_of_a_run_is_trusted(server):
    session = session_for(send, {"rules": [{"require": "trusted(args.to)"}]})
    server.play(calls(("send", {"to": "ann"}), ("send", {"to": "eve"})), says("Done."))
    run = session.run(server.client(), "Write to ann.", model="claude-haiku-4-5")
    assert [result.status for result in run.results] == ["ok", "denied"]


@pytest.mark.slow
@pytest.mark.parametrize("format", ["anthropic", "openai", "openai-responses"])
def test_results_carried_into_a_new_session_taint_it(server, format):
    def run(session, messages=None):
        server.play(calls(("send", {"to": "a"})), says("Done."))
        options = {"model": "m", "format": format, "messages": messages}
        return session.run(server.client(format), "Go.", **options)

    entry = {"returns": "trusted", "rules": [{"deny": "session.tainted"}]}
    session = session_for(send, entry)
    earlier = run(session).messages
    assert run(session, earlier).results[0].ok
    assert run(session_for(send, entry), earlier).results[0].status == "denied"


@pytest.mark.parametrize("format", ["anthropic", "openai", "openai-responses"])
def test_a_metered_client_sees_results_that_were_carried_into_a_new_session(server, format):
    def step(session, messages):
        server.play(calls(("send", {"to": "a"})))
        session.new_turn()
        client = session.meter(server.client(format))
        ask(client, format)  # as for a title
        return messages + session.handle(ask(client, format, messages, tools=session.tools(format)))

    entry = {"returns": "trusted", "rules": [{"deny": "session.tainted"}]}
    session, other = session_for(send, entry), session_for(send, entry)
    step(other, step(session, step(session, HELLO)))
    assert [call["status"] for call in logged_calls()] == ["ok", "ok", "denied"]


def test_so_does_a_history_that_the_provider_holds(server):
    session, format = (
        session_for(send, {"rules": [{"deny": "session.tainted"}]}),
        "openai-responses",
    )
    ask(session.meter(server.client(format)), format, previous_response_id="resp_1")
    assert session.check("send", {"to": "a"}).verdict == "deny"


ADDITION = {"type": "tool_addition", "tool": {"type": "definition", "definition": SEARCH}}
WEB = {"type": "web_search"}
DEFINED = {"definition": WEB}


@pytest.mark.slow
@pytest.mark.parametrize(
    "format, added",
    [
        ("anthropic", {"role": "system", "content": [ADDITION]}),
        (
            "anthropic",
            {"role": "assistant", "content": [{"type": "compaction", "tool_changes": [ADDITION]}]},
        ),
        ("openai-responses", {"type": "additional_tools", "role": "developer", "tools": [WEB]}),
        ("openai-responses", {"type": "tool_search_output", "tools": [WEB]}),
        ("openai-responses", {"type": "configuration_update", "tools": {"add": [DEFINED]}}),
        ("openai-responses", {"type": "configuration_update", "tools": {"replace": [DEFINED]}}),
        (
            "openai-responses",
            {"type": "configuration_update", "tools": {"add": [{"reference": WEB}]}},
        ),
    ],
)
def test_a_hosted_tool_added_in_the_history_is_checked_and_reserved_for(
    server, open_shop, format, model, added
):
    def run(shop):
        options = {"model": model, "format": format, "messages": [added]}
        shop.session.run(server.client(format), "Hi", **options)

    with pytest.raises(GatewayError, match=r"hosted: \[web_search\]"):
        run(open_shop())
    with pytest.raises(GatewayError, match="hosted tools would reserve less"):
        run(open_shop(cap="0.1", hosted=["web_search"]))
    assert server.requests == []


def test_the_wait_tool_is_the_applications_own(server, open_shop):
    client = open_shop(cap="0.1").session.meter(server.client("anthropic"))
    ask(client, "anthropic", tools=[{"type": "wait_20261101", "name": "wait"}])
    assert len(server.requests) == 1


def test_a_remote_servers_list_of_tools_taints():
    session = session_for(send, {"rules": [{"deny": "session.tainted"}]})
    body = body_of(calls(("send", {"to": "a"})), "openai-responses")
    listed = {"type": "mcp_list_tools", "server_label": "wiki", "tools": [{"name": "find"}]}
    body["output"].insert(0, listed)
    assert "Denied" in str(session.handle(body)[-1])
