"""Inputs that are past each limit of docs/limits.md, and the words that each refusal must hold."""

import asyncio
import json
import os
import socket
import tempfile
import threading
from pathlib import Path

from gateway import Gateway, builtin
from gateway.adapters.hook.daemon import Daemon
from gateway.adapters.hook.service import Service
from gateway.audit.entries import kept_checkpoints
from gateway.audit.verify import verify_export
from gateway.mcp.proxy.peer import Peer
from gateway.mcp.proxy.stdio import Stdio
from gateway.runtime.sources import read_definitions
from gateway.sandbox import wire
from tests.fuzz.entry_points import call, list_of, load, load_rule, nested, send
from tests.fuzz.targets.streams import proxy
from tests.support import echo, policy, session_for

MIB = 2**20
CASES = {}


def says(*words):
    def register(case):
        CASES[case] = words
        return case

    return register


@says("invalid", "8,388,608 bytes", "Send less", "limits.argument_size")
def argument_text():
    return call(echo({}), '{"x": "' + "a" * 20 * MIB + '"}')


@says("invalid", "8,388,608 bytes", "Send less")
def arguments_that_share_their_parts():
    return send({}, nested(6, lambda value: [value] * 100, "a" * 100))


@says("invalid", "8,388,608 bytes", "Send less")
def arguments_that_are_long_numbers():
    return send({}, [2**4000] * 7000)


@says("invalid", "64 levels", "Send less", "limits.argument_depth")
def argument_depth():
    return call(echo({}), "[" * MIB)


@says("invalid", "4,096 bits", "as text")
def digits():
    return call(echo({}), '{"x": ' + "9" * MIB + "}")


@says("invalid", "268,435,456 characters", "shorter keys")
def long_keys_over_many_values():
    def count(groups: dict[str, list[int]]):
        return len(groups)

    return call(count, {"groups": {"k" * 100_000: ["a"] * 30_000}})


@says("invalid", "nested too deeply", "Flatten")
def union_that_holds_itself():
    branches = [{"properties": {"a": {"$ref": "#/properties/x"}, name: {}}} for name in "bc"]
    return send({"anyOf": branches}, nested(50, lambda value: {"a": value}, {}))


@says("invalid", "nested too deeply", "Flatten")
def union_of_lists_that_holds_itself():
    branches = [list_of({"$ref": "#/properties/x"}) | {"minItems": least} for least in (0, 1)]
    return send({"anyOf": branches}, nested(50, lambda value: [value], True))


@says("invalid", "too many to say which", "Send fewer")
def faults_under_a_union():
    choices = {"enum": [f"choice {number}" for number in range(2000)]}
    return send({"anyOf": [list_of(choices), {"type": "null"}]}, ["a"] * 20_000)


@says("invalid", "100,000 steps", "Send shorter")
def pattern_steps():
    return send({"pattern": r"^(a+)+\1$"}, "a" * 100 + "b")


@says("invalid", "fewer in long text", "Send shorter")
def pattern_that_scans_again_at_each_step():
    return send({"pattern": r"(?=.*[A-Z]).{8}"}, "a" * MIB)


@says("invalid", "1 s a call", "Send shorter")
def pattern_time_over_many_values():
    return send(list_of({"not": {"pattern": r"^(a+)+\1$"}}), ["a" * 13 + "b"] * 100_000)


@says("error", "16,777,216 bytes", "ask for less")
def result_size():
    def dump():
        return "a" * 17 * MIB

    return call(dump, {})


@says("over the size limit")
def worker_frame():
    header = wire.frame(wire.RETURNED)[:1] + (2**60).to_bytes(8)
    try:
        return list(wire.Frames(16 * MIB).feed(header))
    except wire.BadFrame as error:
        return error


@says("4,194,304 bytes", "split the policy")
def policy_size():
    try:
        return Gateway("/dev/zero")
    except Exception as error:
        return error


@says("48 levels", "Flatten")
def policy_depth():
    return load("a: " + "[" * MIB)


@says("500,000 values", "split the policy")
def policy_aliases():
    lines = [f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]" for n in range(40)]
    return load("\n".join(["a0: &a0 x", *lines]))


@says("16,777,216 bytes", "split the policy")
def policy_aliases_of_long_text():
    return load(f"a: &a {'x' * MIB}\nb: [{'*a, ' * 10_000}]")


@says("over 100 faults", "Fix these")
def policy_faults():
    held, wanted = ([f"{letter}{number}" for number in range(2000)] for letter in "st")
    tools = f"tools: {{a: {{effect: read, scopes: {wanted}}}}}"
    return load(f"principals: {{a: {{scopes: {held}}}}}\n{tools}")


@says("366 days", "Use")
def duration():
    return load("approval: {timeout: 367d}")


@says("67,108,864 bytes", "Export the log again")
def line_of_an_export():
    return verify_export(Path("/dev/zero")).fault


@says("67,108,864 bytes", "Split it")
def file_of_kept_checkpoints():
    try:
        return kept_checkpoints(Path("/dev/zero"))
    except ValueError as error:
        return error


@says("8,388,608 bytes", "Split it")
def definitions_file():
    try:
        return read_definitions(Path("/dev/zero"))
    except ValueError as error:
        return error


def _references(levels, link):
    parts = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(levels)}
    schema = {"properties": {"x": {"$ref": "#/$defs/d0"}}, "$defs": parts | {f"d{levels}": {}}}
    return load("tools: {echo: {effect: read}}", [echo(schema)])


@says("10,000 branches", "flatten it")
def schema_branches():
    return _references(40, lambda reference: {"anyOf": [reference, dict(reference)]})


@says("100 levels", "flatten it")
def schema_levels():
    return _references(2000, lambda reference: reference)


@says("10,000 characters", "Split it")
def rule_length():
    return load_rule("1" + " " * 500_000 + "> 2")


@says("about 30 steps", "Split it")
def rule_depth():
    return load_rule("(" * 4000 + "true" + ")" * 4000)


@says("denied", "10,000 items", "Send fewer")
def rule_loop():
    return send({}, [0] * 20_000, "args.x.exists(a, a < 0)")


@says("denied", "2 s", "Send fewer")
def rule_time():
    return send({}, ["ab"] * 9000, "args.x.exists(a, args.y.contains(a))", y="a" * 2 * MIB)


@says("denied", "replace()", "100,000,000", "Send shorter")
def rule_that_multiplies_text():
    return send({}, "a" * 100_000, "args.x.replace('a', args.y) == ''", y="b" * 100_000)


@says("denied", "contains()", "10,000,000,000", "Send shorter")
def rule_that_searches_for_long_text():
    return send({}, "a" * 2 * MIB, "args.x.contains(args.y)", y="a" * MIB + "b")


@says("denied", "at most 4,096 characters")
def path_length():
    return send({}, "a/" * MIB, "secret_file(args.x)")


def _command(text, rule="may_run(args.x, 'rm')"):
    """It is only judged: the tool hands the text back."""
    return send({}, text, rule)


@says("denied", "32,768 characters", "Split it")
def command_length():
    return _command("ls " + "a" * MIB)


@says("denied", "256 parts", "Split it")
def command_parts():
    return _command("ls\n" * 5000)


@says("denied", "1,024 uses", "Split it")
def command_operators():
    return _command("ls|" * 5000)


@says("denied", "8 uses of `<<`", "Split it")
def command_here_documents():
    return _command("cat <<E\nE\n" * 1000)


@says("denied", "16 levels", "Split it")
def command_nesting():
    return _command(nested(500, "ls $({})".format, "ls"))


@says("denied", "8 programs", "Split it")
def command_wrappers():
    return _command("eval " * 1000 + "ls")


@says("denied", "20,000 files", "Split it")
def command_files():
    for number in range(500):
        Path(str(number)).touch()
    return _command("cat" + " *" * 100, "may_touch_secret(args.x)")


@says("error", "16,777,216 bytes", "split it")
def file_size():
    Path("large").write_text("a")
    os.truncate("large", 2**32)
    settings = policy({"edit_file": {"effect": "write"}})
    session = Gateway(settings, tools=builtin.tools("files")).session()
    result = session.call("edit_file", {"path": "large", "old_text": "a", "new_text": "b"})
    return f"{result.status}: {result.content}"


def _through_stdio(size, start=b""):
    """What the proxy answers to a line of that size, and to a ping after it."""
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as answers:
        given.write(start)
        given.seek(size)
        given.write(b'\n{"jsonrpc": "2.0", "id": "next", "method": "ping"}\n')
        given.seek(0)
        os.dup2(given.fileno(), 0)
        os.dup2(answers.fileno(), 1)
        asyncio.run(Stdio().serve(proxy(Path())))
        answers.seek(0)
        return answers.read().decode()


@says("33,554,432 bytes", "Send less", '"id":"next","result"')
def mcp_message():
    return _through_stdio(200 * MIB)


@says("400 levels", '"id":"next","result"')
def mcp_depth():
    return _through_stdio(MIB, b"[" * MIB)


@says("1,024 requests are open", "Wait")
def mcp_open_requests():
    sent, server = [], proxy(Path())
    peer = Peer(sent.append)

    async def flood():
        for id in range(1025):
            server.receive(peer, sent.append, {"id": id, "method": "ping"})
        await server.idle()

    asyncio.run(flood())
    return json.dumps(sent[0])


@says("134,217,728 bytes", "Send less")
def hook_event():
    hook, served = socket.socketpair()
    service = Service("policy.yaml", os.environ["GATEWAY_STORE"], "")
    daemon = Daemon(served, "socket", "policy.yaml", service)
    threading.Thread(target=daemon._answer, args=(served,)).start()
    hook.sendall(b"%d\n" % (129 * MIB))
    for _ in range(129):
        hook.sendall(bytes(MIB))
    return hook.recv(1000)


@says("ask", "256 parts", "Split it")
def command_that_a_person_is_asked_about():
    entry = {"effect": "irreversible", "rules": [{"allow": "only_runs(args.x, 'ls')"}]}
    session = session_for(echo({"properties": {"x": {}}}), entry)
    return session.check("echo", {"x": "ls\n" * 300})
