"""Someone who follows a page from top to bottom, in a folder of their own."""

import contextlib
import inspect
import io
import json
import os
import re
import shutil
import socket
import sys
import sysconfig
from pathlib import Path
from unittest import mock

import yaml

from gateway import Gateway
from tests.adapters.loopback import ModelServer, calls, says
from tests.docs.cannot_run import is_excused
from tests.docs.output import compare
from tests.docs.shell import Shell
from tests.examples.copies import copy_examples
from tests.support import ROOT

_QUIET = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "DISABLE_TELEMETRY": "1",
    "DISABLE_ERROR_REPORTING": "1",
    "DISABLE_AUTOUPDATER": "1",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "CLAUDE_AGENT_SDK_SKIP_VERSION_CHECK": "1",
}
_SCHEME = r"(?:https?|wss?|postgres(?:ql)?)://(?:[^/@\s]*@)?"
_ADDRESS = re.compile(rf"\b(?:{_SCHEME}|(?=localhost:\d|127\.0\.0\.1:\d))([^/\s\"'?]*)")


def look_up_then_say(text):
    """A model that calls `get_order` once in each user turn, and then answers."""

    def reply(request):
        last = json.dumps((request.get("messages") or request["input"])[-1])
        answered = re.search('"tool_result"|"role": "tool"|call_output', last)
        if answered or "get_order" not in json.dumps(request.get("tools")):
            return says(text)
        return calls(("get_order", {"order_id": "A7"}))

    return reply


class Reader:
    """The folder has shop.py, its data/, and copies of policies/, tools/ and audit/."""

    def __init__(self, root, stack):
        self.root, self.stack, self.folder = root, stack, root / "project"
        self.names = {"__name__": "__main__"}  # the globals of the page's Python
        self.base = {"version": 1, "name": "example"}  # what a piece of a policy is added to
        self.tools = ["--tools", "shop.py"]  # how `gateway check` finds a policy's tools
        self.example, self.output = None, ""
        self.typed, self.exit_code = "", 0  # for the next command only
        self._swaps = {}
        self._shell = stack.enter_context(contextlib.closing(Shell(root)))
        self.model = stack.enter_context(ModelServer(look_up_then_say("Done.")))
        self._own_addresses = {self.model.url.removeprefix("http://")}
        self._furnish()
        self._move_in()

    def _furnish(self):
        copy_examples(self.folder)
        shutil.copytree(ROOT / "audit", self.folder / "audit")
        shutil.copy(Path(__file__).with_name("example_tools.py"), self.folder / "shop.py")
        self.write("data/orders.json", '{"A7": {"status": "delivered", "city": "臺北市"}}')

    def _move_in(self):
        foreign = re.compile(r"(?i)CLAUDE|XDG_|PG|.*_proxy$|(ANTHROPIC|OPENAI)_(?!OPEN_TELEMETRY)")
        variables = {k: v for k, v in os.environ.items() if not foreign.match(k)} | _QUIET
        variables["PATH"] = sysconfig.get_path("scripts") + os.pathsep + variables["PATH"]
        for name, folder in {"HOME": "home", "XDG_RUNTIME_DIR": "run", "TMPDIR": "tmp"}.items():
            variables[name] = str(self.root / folder)
            os.mkdir(variables[name], 0o700)
        for provider in ("anthropic", "openai"):
            variables[f"{provider.upper()}_API_KEY"] = "test"
            variables[f"{provider.upper()}_BASE_URL"] = self.model.base_url(provider)
        self.stack.enter_context(mock.patch.dict(os.environ, variables, clear=True))
        self.stack.enter_context(contextlib.chdir(self.folder))
        self.stack.enter_context(mock.patch.object(sys, "path", [str(self.folder), *sys.path]))
        self.stack.callback(self._forget_modules)
        opening = Gateway.__init__

        def closed_later(gateway, *arguments, **options):
            opening(gateway, *arguments, **options)
            self.stack.callback(gateway.close)

        self.stack.enter_context(mock.patch.object(Gateway, "__init__", closed_later))

    def _forget_modules(self):
        for path in self.folder.glob("*.py"):
            sys.modules.pop(path.stem, None)

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str) else yaml.safe_dump(content, sort_keys=False)
        path.write_text(text, encoding="utf-8")

    def swap(self, printed, real):
        """From here on, the page's `printed` stands for `real`: a port, an id or an address."""
        self._swaps[printed] = real
        self._own_addresses |= {*_ADDRESS.findall(real), real}

    def swap_port(self, printed):
        """Gives the page a free port in place of the one that it names, and returns it."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.swap(str(printed), str(port))
        self._own_addresses |= {f"127.0.0.1:{port}", f"localhost:{port}"}
        return port

    def swapped(self, text):
        if not self._swaps:
            return text
        pieces = "|".join(map(re.escape, sorted(self._swaps, key=len, reverse=True)))
        return re.sub(pieces, lambda match: self._swaps[match[0]], text)

    def _stay_at_home(self, text):
        foreign = set(_ADDRESS.findall(text)) - self._own_addresses
        assert not foreign, f"Swap {foreign} for a server of the test's own."

    def follow(self, example):
        text, language = self.swapped(example.text), example.language
        if language == "sh" and is_excused(text):
            return
        how = {"sh": self.sh, "python": self.python, "diff": self.diff}
        how |= {"yaml": self.yaml, "json": self.json}
        assert language in how, f"Nothing runs a `{language}` block. Give it an `instead` hook."
        self.output = how[language](text) or ""
        if example.shown:
            self.shows(example.shown, self.output)

    def shows(self, shown, printed):
        self._swaps |= compare(self.swapped(shown), printed)

    def sh(self, command):
        self._stay_at_home(command)
        done = self._shell.run(command, self.typed)
        expected, self.typed, self.exit_code = self.exit_code, "", 0
        assert done.code == expected, f"`{command}` exited with {done.code}:\n{done.out}{done.err}"
        return done.out

    def end_jobs(self):
        """Stops the commands that were started with `&`."""
        self._shell.close()

    def python(self, code):
        self._stay_at_home(code)
        self._save(code)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(code, "example.py", "exec", dont_inherit=True), self.names)
            for name in re.findall(r"^def (test_\w+)", code, re.MULTILINE):
                test = self.names[name]
                test(*[self.root for _tmp_path in inspect.signature(test).parameters])
        return printed.getvalue()

    def diff(self, text):
        return self.python("\n".join(one[1:] for one in text.splitlines() if one[:1] != "-"))

    def json(self, text):
        json.loads(text)

    def yaml(self, text):
        keys = yaml.safe_load(text)
        if "version" in keys:
            return self.check_policy(self._save(text, "policy.yaml"))
        if set(keys) <= {"sandbox", "rules", "remember"}:
            text = "tools:\n  refund:\n    effect: irreversible\n" + re.sub("(?m)^", "    ", text)
            keys = ["tools"]
        rest = {key: value for key, value in self.base.items() if key not in keys}
        self.write("piece.yaml", yaml.safe_dump(rest, sort_keys=False) + text)
        return self.check_policy("piece.yaml")

    def check_policy(self, name):
        policy = yaml.safe_load(Path(name).read_bytes())
        self._stay_at_home(str(policy.get("sources")))
        options = " ".join([name, *([] if "sources" in policy else self.tools)])
        remarks = [
            json.loads(one) for one in self.sh(f"gateway check {options} --json").splitlines()
        ]
        faults = [one for one in remarks if one["kind"] in ("no-definition", "unreachable")]
        assert not faults, faults
        if "tests" in policy:
            self.sh(f"gateway test {options}")

    def _save(self, text, name=None):
        """A block that starts with a comment such as `# policy.yaml` is that file."""
        if named := re.match(r"# ([\w./-]+\.(?:py|yaml))\b", text):
            name = named[1]
        if name:
            self.write(name, text)
        return name
