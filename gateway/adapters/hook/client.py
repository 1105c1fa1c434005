"""The process that Claude Code starts for each event. It passes the event to the daemon.

Every tool call waits for this, so it imports next to nothing: `json`, `socket` or `typing` alone
would cost more than the decision.
"""

import _socket
import os
import sys
from _blake2 import blake2b

BLOCK, WARN = 2, 1
HEARTBEAT = b"\n"
STOP = b"stop\n"
ISOLATED = (sys.executable, "-I", "-S", os.path.join(os.path.dirname(__file__), "isolated.py"))
# Names the settings file that holds the hook, so that rules can protect it.
SETTINGS_VARIABLE = "GATEWAY_HOOK_SETTINGS"
# What the daemon is told of the hook's environment, in this order.
VARIABLES = (
    "CLAUDE_PROJECT_DIR",
    "CLAUDE_CONFIG_DIR",
    "CLAUDE_CODE_SESSION_ATTENDED",
    "CLAUDE_PID",
    SETTINGS_VARIABLE,
)

_PROTOCOL = "2"
_SILENCE_SECONDS = 30
# Blocking any of these would hold up the user, or keep the agent going, and prevent no call.
REPORTS = (
    "PostToolUse",
    "PostToolUseFailure",
    "PostToolBatch",
    "UserPromptSubmit",
    "Stop",
    "StopFailure",
    "SubagentStop",
    "SessionEnd",
)


def plain_options(words: list[str]) -> tuple[str, str, str, bool, str, str] | None:
    """Return the arguments of `relay`, or None for a command line that needs the full parser."""
    values, policies, inbox = (
        dict.fromkeys(("--store", "--as", "--user", "--tenant"), ""),
        [],
        False,
    )
    ahead = words[::-1]
    while ahead:
        word = ahead.pop()
        if word in values and ahead:
            values[word] = ahead.pop()
        elif word == "--inbox":
            inbox = True
        elif word.startswith("-"):
            return None
        else:
            policies.append(word)
    store, principal, user, tenant = values.values()
    return (policies[0], store, principal, inbox, user, tenant) if len(policies) == 1 else None


def relay(policy: str, store: str, principal: str, inbox: bool, user: str, tenant: str) -> int:
    """Answer the event on stdin. Returns the exit code."""
    event = b""
    try:
        event = sys.stdin.buffer.read()
        store = store or os.environ.get("GATEWAY_STORE", "")
        setup = [_anchored(policy), store and _anchored(store), principal, user, tenant]
        told = ["inbox" if inbox else "", *(os.environ.get(name, "") for name in VARIABLES)]
        request = b"\0".join([*map(os.fsencode, told), event])
        code, out, err = _ask_daemon(setup, b"%d\n%b" % (len(request), request))
        sys.stdout.buffer.write(out)
        sys.stdout.buffer.flush()
        sys.stderr.buffer.write(err)
        return int(code)
    except BaseException as error:  # any other exit would let the call run
        print(f"gateway: the hook failed, so no tool may run. {error!r}", file=sys.stderr)
        return WARN if _is_report(event) else BLOCK


def leave(code: int) -> None:
    """Exit at once. Python's own clean-up is not needed, and would add a tenth to the wait."""
    try:
        sys.stderr.flush()
    finally:
        os._exit(code)


def socket_folder() -> str:
    base = os.environ.get("XDG_RUNTIME_DIR", "")
    if not os.path.isdir(base):
        base = os.environ.get("TMPDIR") or "/tmp"
    return os.path.abspath(os.path.join(base, f"tool-gateway-{os.getuid()}"))


def enter_socket_folder() -> None:
    """Change to the sockets' folder, since a socket's path may have only about 100 bytes."""
    folder = socket_folder()
    if not os.path.lexists(folder):
        os.makedirs(folder, 0o700, exist_ok=True)
    os.chdir(folder)
    status = os.lstat(folder)
    if status.st_uid != os.getuid() or status.st_mode & 0o170077 != 0o040000:
        raise OSError(
            f"{folder} must be a folder that only you can use. Remove it, or set XDG_RUNTIME_DIR."
        )


def connect(name: str) -> _socket.socket | None:
    connection = _socket.socket(_socket.AF_UNIX)
    try:
        connection.connect(name)
    except (FileNotFoundError, ConnectionRefusedError):
        connection.close()
        return None
    return connection


def exchange(connection: _socket.socket, request: bytes) -> bytes:
    """Send a request, and return all that the daemon says before it hangs up."""
    pieces = []
    try:
        connection.settimeout(_SILENCE_SECONDS)
        connection.sendall(request)
        while piece := connection.recv(65536):
            pieces.append(piece)
    except ConnectionError:
        pass
    finally:
        connection.close()
    return b"".join(pieces).lstrip(HEARTBEAT)


def _anchored(path: str) -> str:
    # The hook's own working folder follows the agent's `cd`, and must not choose the policy.
    project = os.environ.get("CLAUDE_PROJECT_DIR", "")
    is_url = "://" in path
    return path if is_url else os.path.abspath(os.path.join(project, os.path.expanduser(path)))


def _ask_daemon(setup: list[str], request: bytes) -> list[bytes]:
    homes = [os.environ.get(name, "") for name in ("HOME", "XDG_STATE_HOME")]
    key = os.fsencode("\0".join([_PROTOCOL, sys.prefix, __file__, *setup, *homes]))
    name = blake2b(key, digest_size=10).hexdigest()
    enter_socket_folder()
    # A daemon that is idle, or has been upgraded, hangs up as it leaves.
    for _ in range(3):
        connection = connect(f"{name}.sock") or _start_daemon(name, setup)
        reply = exchange(connection, request).split(b"\0")
        if len(reply) == 4:
            return reply[:3]
    raise OSError(f"Its background process gave no answer. See {os.path.abspath(name)}.log.")


def _start_daemon(name: str, setup: list[str]) -> _socket.socket:
    import contextlib
    import fcntl
    import subprocess

    address = f"{name}.sock"
    with contextlib.ExitStack() as stack:
        folder = os.open(".", os.O_RDONLY)
        stack.callback(os.close, folder)
        fcntl.flock(folder, fcntl.LOCK_EX)
        if connection := connect(address):
            return connection
        with contextlib.suppress(FileNotFoundError):
            os.unlink(address)
        # Bound here, so that hooks queue while the daemon starts, and hear at once if it can't.
        listener = stack.enter_context(contextlib.closing(_socket.socket(_socket.AF_UNIX)))
        listener.bind(address)
        listener.listen(1024)
        policy, store, *owner = setup
        subprocess.Popen(
            [*ISOLATED, "daemon", address, policy, *owner],
            env=os.environ | {"GATEWAY_STORE": store},  # any user can read a command line
            stdin=listener.fileno(),
            stdout=stack.enter_context(open(f"{name}.log", "ab")),
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        connection = _socket.socket(_socket.AF_UNIX)
        connection.connect(address)
        return connection


def _is_report(event: bytes) -> bool:
    import json

    try:
        return json.loads(event)["hook_event_name"] in REPORTS
    except (ValueError, LookupError, TypeError, RecursionError):
        return False
