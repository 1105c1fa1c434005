"""A project, a home folder and a socket folder of the test's own, and ways to act in them."""

import itertools
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import claude_agent_sdk

from gateway.adapters.hook import client
from gateway.adapters.hook.service import Service
from gateway.approval.manager import Approvals
from gateway.store import Store
from tests.support import eventually, logged_calls

CLAUDE = Path(claude_agent_sdk.__file__).parent / "_bundled/claude"
MODEL = "claude-haiku-4-5"
QUIET = dict.fromkeys(
    (
        "DISABLE_TELEMETRY",
        "DISABLE_ERROR_REPORTING",
        "DISABLE_AUTOUPDATER",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
        "CLAUDE_AGENT_SDK_SKIP_VERSION_CHECK",
    ),
    "1",
)
SERVER = """
from mcp.server.mcpserver import MCPServer
server = MCPServer("shop")
@server.tool()
def pay(amount: int) -> str:
    return f"Paid {amount}."
server.run()
"""
_ids = itertools.count()


class Stage:
    def __init__(self, root):
        self.root, self.project, self.home = root, root / "project", root / "home"
        self.policy = root / "policy.yaml"
        self.env = QUIET | {
            "HOME": str(self.home),
            "CLAUDE_CONFIG_DIR": str(self.home / ".claude"),
            "XDG_STATE_HOME": str(self.home / "state"),
            "XDG_RUNTIME_DIR": str(root / "run"),
            "TMPDIR": str(root / "tmp"),
        }
        self.sockets = root / "run" / f"tool-gateway-{os.getuid()}"
        for folder in (self.project, self.home, root / "run", root / "tmp"):
            folder.mkdir(exist_ok=True)
        self._service = None

    def write_policy(self, tools, **top):
        self.policy.write_text(json.dumps({"version": 1, "name": "test", "tools": tools, **top}))

    def event(self, kind="PreToolUse", **fields):
        return {"hook_event_name": kind, "session_id": "s1", "cwd": str(self.project), **fields}

    def pre(self, tool, args, **fields):
        id = f"toolu_{next(_ids)}"
        return self.event(tool_name=tool, tool_input=args, **{"tool_use_id": id, **fields})

    def send(self, event, *, inbox=False, beat=lambda: True, principal="", **variables):
        """To the daemon's service, in this process."""
        self._service = self._service or Service(str(self.policy), "", principal)
        raw = event if isinstance(event, bytes) else json.dumps(event).encode()
        told = dict.fromkeys(client.VARIABLES, "") | {"CLAUDE_PROJECT_DIR": str(self.project)}
        return self._service.answer(raw, told | variables, inbox, beat)

    def play(self, tool, args, response="done", **fields):
        """One call as Claude Code would make it. Returns the verdict."""
        event = self.pre(tool, args, **fields)
        said = verdict(self.send(event))
        if said != "deny":
            self.send(post(event, response))
        return said

    def hook(self, event, *arguments, **options):
        """Through the real command."""
        raw = event if isinstance(event, str) else json.dumps(event)
        return self.gateway(
            "hook", "claude-code", *(arguments or [self.policy]), input=raw, **options
        )

    def gateway(self, *arguments, input="", cwd=None):
        command = [sys.executable, "-P", "-m", "gateway", *map(str, arguments)]
        options = {"capture_output": True, "text": True, "timeout": 120}
        return subprocess.run(command, input=input, cwd=cwd or self.project, **options)

    def claude(self, model, *arguments):
        return subprocess.run(
            [CLAUDE, "-p", "Go.", "--model", MODEL, *arguments],
            env=os.environ | self.model_env(model),
            cwd=self.project,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=150,
        )

    def model_env(self, model):
        return {"ANTHROPIC_BASE_URL": model.url, "ANTHROPIC_API_KEY": "test"}

    def stop_daemons(self):
        before = os.getcwd()
        try:
            for path in self.sockets.glob("*.sock"):
                os.chdir(self.sockets)
                if connection := client.connect(path.name):
                    client.exchange(connection, client.STOP)
        finally:
            os.chdir(before)

    def close(self):
        if self._service:
            self._service.close()
        self.stop_daemons()


def post(event, response="done", **fields):
    return event | {"hook_event_name": "PostToolUse", "tool_response": response, **fields}


def said(response):
    return json.loads(response.stdout or "{}").get("hookSpecificOutput", {})


def verdict(response):
    """`pass` where the hook has no objection, and leaves it to Claude Code's own permissions."""
    code = response.code if hasattr(response, "code") else response.returncode
    assert code in (0, 2), response.stderr
    return "deny" if code == 2 else said(response).get("permissionDecision", "pass")


def statuses():
    return [call["status"] for call in logged_calls()]


def answering(*answers):
    """Start a person who answers the next requests in the store."""

    def work():
        store = Store()
        desk = Approvals(store)
        for answer in answers:
            desk.answer(eventually(desk.list)[0].id, answer)
        store.close()

    Store().close()
    threading.Thread(target=work, daemon=True).start()


def told(model):
    """The text of each tool result that the model was sent, by the last request."""
    blocks = [
        block
        for message in model.requests[-1]["messages"]
        if isinstance(message["content"], list)
        for block in message["content"]
    ]
    return [json.dumps(block["content"]) for block in blocks if block["type"] == "tool_result"]
