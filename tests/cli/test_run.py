import socket
import sys

import pexpect
import pytest
import typer
from typer.testing import CliRunner

from gateway.cli.run import run_command
from gateway.runtime import backoff
from tests.adapters.loopback import FORMATS, MODELS, ModelServer, Raw, calls, fails, says
from tests.support import records

TOOLS = '''
def get_weather(city: str) -> str:
    """The weather now."""
    return f"{city}: 晴"
'''
POLICY = """
version: 1
name: weather
sources: [{python: weather.py}]
principals:
  guest: {scopes: [weather]}
budgets:
  model_usd: {limit: 1, per: session}
tools:
  get_weather:
    effect: read
    scopes: [weather]
    sandbox: none
    rules:
      - {id: no-mars, deny: args.city == "Mars"}
"""
TAIPEI = calls(("get_weather", {"city": "臺北市"}))


@pytest.fixture
def policy(tmp_path):
    (tmp_path / "weather.py").write_text(TOOLS, encoding="utf-8")
    (tmp_path / "policy.yaml").write_text(POLICY, encoding="utf-8")
    return tmp_path / "policy.yaml"


@pytest.fixture
def server():
    with ModelServer() as server:
        yield server


@pytest.fixture
def command(policy, monkeypatch, tmp_path):
    for name in ("XDG_CONFIG_HOME", "ANTHROPIC_CONFIG_DIR", "ANTHROPIC_AUTH_TOKEN"):  # no login
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(backoff, "FIRST_PAUSE", 0)
    app = typer.Typer()
    app.command()(run_command)

    def command(*arguments, input=None):
        return CliRunner().invoke(app, [str(policy), *arguments], input, catch_exceptions=False)

    return command


@pytest.fixture
def ask(command, server):
    def ask(*arguments, format="anthropic", input=None):
        where = ("--provider", format, "--base-url", server.base_url(format))
        return command("--model", MODELS[format], *where, *arguments, input=input)

    return ask


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("stream", ["--stream", "--no-stream"])
def test_one_answer_shows_calls_verdicts_and_results(ask, server, format, stream):
    server.play(TAIPEI, calls(("get_weather", {"city": "Mars"})), says("臺北市是晴天。"))
    result = ask("天氣如何？", stream, "--system", "Be brief.", format=format)
    call, outcome, _, denial, answer = result.stdout.splitlines()
    assert call == '→ get_weather {"city": "臺北市"}'
    assert outcome.startswith("  ← ok") and outcome.endswith("臺北市: 晴")
    assert denial.startswith("  ← denied") and "no-mars" in denial
    assert (answer, result.exit_code) == ("臺北市是晴天。", 0)
    assert "Be brief." in str(server.requests[0])


def test_the_calls_are_recorded_for_the_user_and_tenant(ask, server):
    server.play(TAIPEI, says("Sunny."))
    assert ask("Weather?", "--user", "ann", "--tenant", "acme").exit_code == 0
    assert [(one["user"], one["tenant"]) for one in records("decision")] == [("ann", "acme")]


def test_text_from_the_model_stays_text(ask, server):
    nasty = "\x1b[2J[bold]x\u202e\r"
    server.play(calls(("get_weather", {"city": nasty}), (nasty, {})), says(nasty))
    output = ask("Hi").output
    assert not set(output) & set("\x1b\u202e\r")
    assert "\\x1b[2J[bold]x\\u202e\\r\n" in output


def test_a_limit_stops_the_turn_and_the_chat_goes_on(ask, server):
    server.play(TAIPEI, TAIPEI, TAIPEI, says("Sorry."))
    result = ask(input="\ufeffWeather?\r\n\r\nStop that.\r\n")
    assert "Stopped: The model made the same call 3 times" in result.stderr
    assert result.stdout.endswith("Sorry.\n") and result.exit_code == 1
    history = server.requests[-1]["messages"]
    assert (history[0]["content"], len(history)) == ("Weather?", 8)


def test_a_prompt_that_failed_is_not_sent_again(ask, server):
    server.play(fails(400, "Too long."), says("Hi."))
    result = ask(input="First\nSecond\n")
    assert "answered HTTP 400: Too long." in result.stderr
    assert server.requests[-1]["messages"] == [{"role": "user", "content": "Second"}]


def test_a_reply_that_was_cut_short_is_a_finding(ask, server):
    server.play(says("It is", ending="cut_short"))
    result = ask("Hi")
    assert (result.stdout, result.exit_code) == ("It is\n", 1)
    assert "cut short (max_tokens)" in result.stderr


@pytest.mark.parametrize("format", FORMATS[:2])
@pytest.mark.parametrize(
    ("step", "complaint"),
    [
        (fails(401, "Bad key sk-secret"), "_API_KEY"),
        (fails(404, "No such\nmodel"), "No such model"),
        (fails(503), "HTTP 503"),
        (Raw("<html>", headers={"content-type": "text/html"}), "not a model's reply"),
        (Raw("{broken"), "broke off"),
    ],
)
def test_a_failing_server_gets_one_line(ask, server, format, step, complaint):
    server.play(step)
    result = ask("Hi", format=format)
    (line,) = result.output.splitlines()
    assert complaint in line and "sk-secret" not in line and result.exit_code == 1


def test_an_unreachable_server_gets_one_line(command):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://me:secret@127.0.0.1:{unused.getsockname()[1]}/v1"
        result = command("Hi", "--model", "gpt-4o", "--base-url", url)
    (line,) = result.output.splitlines()
    assert "Can't reach http://127.0.0.1" in line and result.exit_code == 1


@pytest.mark.parametrize("sdk", FORMATS[:2])
def test_a_missing_key_gets_one_line(command, sdk):
    # With no prompt and no input, nothing could be sent even if a key were found.
    result = command("--provider", sdk, input="")
    (line,) = result.output.splitlines()
    assert f"Set {sdk.upper()}_API_KEY" in line and result.exit_code == 2


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["Hi", "--provider", "opnai"], "Did you mean `openai`?"),
        (["Hi", "--base-url", "127.0.0.1:8080"], "must look like"),
        (["Hi", "--as", "gest"], "Did you mean `guest`?"),
        (["Hi", "--context", "tier"], "KEY=VALUE"),
        (["Hi", "--context", "tier:=gold"], "leave out the colon"),
        (["Hi", "--model", "own"], "prices: {own: {input: 0, output: 0}}"),
        (["Caf\udce9"], "not UTF-8"),
        ([" "], "empty"),
    ],
)
def test_misuse_names_the_fix(ask, server, arguments, complaint):
    result = ask(*arguments)
    (line,) = result.output.splitlines()
    assert complaint in line and (result.exit_code, server.requests) == (2, [])


def test_several_principals_need_a_choice(ask, policy):
    policy.write_text(POLICY.replace("principals:", "principals:\n  admin: {scopes: [weather]}"))
    assert "--as: admin, guest" in ask("Hi").output
    assert ask("Hi", "--as", "admin").exit_code == 0


def test_context_reaches_the_rules(ask, server, policy):
    policy.write_text(POLICY + '      - require: context.id == "007" && context.tier > 1\n')
    for tier, verdict in ((2, "← ok"), (1, "← denied")):
        server.play(TAIPEI, says("Done."))
        assert verdict in ask("Hi", "--context", "id=007", "--context", f"tier:={tier}").stdout


def test_a_chat_in_a_terminal(policy, server):
    server.play(TAIPEI, says("晴天。"), says("Bye."))
    arguments = ["-m", "gateway", "run", str(policy), "--model", MODELS["anthropic"]]
    arguments += ["--base-url", server.url]
    with pexpect.spawn(sys.executable, arguments, encoding="utf-8", timeout=120) as chat:
        for prompt, answer in (("Weather?", "晴天。"), ("Thanks.", "Bye.")):
            chat.expect_exact("> ")
            chat.sendline(prompt)
            chat.expect_exact(answer)
        chat.expect_exact("> ")
        chat.sendline("exit")
        chat.expect(pexpect.EOF)
    assert chat.exitstatus == 0
    assert server.requests[-1]["stream"] and len(server.requests[-1]["messages"]) == 5


def test_the_closing_line_names_the_store_that_was_given(ask, tmp_path_factory):
    store = tmp_path_factory.mktemp("elsewhere") / "log.db"
    assert f"--store {store}`" in ask("Hello", "--store", str(store)).stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "OPENAI_API_KEY", "OPENAI_ADMIN_KEY"]
)
def test_a_key_goes_only_to_the_server_that_it_is_for(ask, server, monkeypatch, name):
    sdk = name.partition("_")[0]
    monkeypatch.setenv(name, "key-canary")
    server.play(says("One."), says("Two."))
    assert ask("Hi", format=sdk.lower()).exit_code == 0
    assert "key-canary" not in str(server.headers[0])
    monkeypatch.setenv(f"{sdk}_BASE_URL", server.base_url(sdk.lower()))
    assert ask("Hi", format=sdk.lower()).exit_code == 0
    assert ("key-canary" in str(server.headers[1])) == ("ADMIN" not in name)
