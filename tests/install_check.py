"""Installs the built wheel as a user would: python -m tests.install_check [EXTRA…]

The wheel alone, and then each extra, gets a new virtual environment outside the checkout, with
the newest versions that pyproject.toml allows. It needs a package index, and uses uv if there is
one, since pip takes several times as long.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent
UV = shutil.which("uv")

SERVE = """
import httpx2, json, pathlib, subprocess, sys

pathlib.Path("tools.py").write_text("def ping(): ...")
pathlib.Path("policy.yaml").write_text(json.dumps(policy | {"sources": [{"python": "tools.py"}]}))
command = [sys.executable, "-m", "gateway", "serve", "policy.yaml", "--port", "0"]
with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as node:
    try:
        url = node.stdout.readline().strip()
        assert httpx2.get(f"{url}/readyz", timeout=60).is_success
        assert "<form" in httpx2.get(url, follow_redirects=True, timeout=60).text
    finally:
        node.terminate()
"""
# For each extra: the modules that need it, and a use of it. `session` has one tool.
EXTRAS = {
    "claude": (
        ["gateway.adapters.claude_agent", "gateway.adapters.hook.sdk_"],
        "from claude_agent_sdk import ClaudeAgentOptions\n"
        "from gateway.adapters.claude_agent import guard\n"
        "guard(session, ClaudeAgentOptions())",
    ),
    "langchain": (["gateway.adapters.frameworks.langchain"], "session.langchain()"),
    "mcp-http": (["gateway.mcp.proxy.http", "gateway.mcp.upstream.http"], ""),
    "openai": (
        [],
        "from gateway.testing import ScriptedModel, call\n"
        "client = ScriptedModel(call('ping'), 'Done.').client('openai')\n"
        "assert session.run(client, 'Go.', model='gpt-4o').results[0].ok",
    ),
    "openai-agents": (
        ["gateway.adapters.frameworks.openai_agents"],
        "from agents import Agent, function_tool\n"
        "session.openai_agents(Agent('Clerk', tools=[function_tool(ping)]))",
    ),
    "otel": ([], "import opentelemetry.trace"),
    "postgres": (["gateway.store.postgres"], "import psycopg"),
    "pydantic-ai": (["gateway.adapters.frameworks.pydantic_ai"], "session.pydantic_ai()"),
    "server": (["gateway.server"], SERVE),
}
SESSION = '''
from gateway import Gateway

def ping():
    """Answer."""
    return "pong"

policy = {"version": 1, "name": "check", "tools": {"ping": {"effect": "read"}}}
session = Gateway(policy, tools=[ping]).session()
assert session.call("ping", {}).value == "pong"
'''
IMPORT_ALL = """
import importlib, importlib.metadata, json
failed = {}
for file in importlib.metadata.files("tool-gateway"):
    parts = [part for part in file.with_suffix("").parts if part != "__init__"]
    if file.suffix == ".py" and all(map(str.isidentifier, parts)) and "__main__" not in parts:
        try:
            importlib.import_module(".".join(parts))
        except ImportError as error:
            failed[".".join(parts)] = str(error)
print(json.dumps(failed))
"""


class Failed(Exception):
    pass


def run(*command, **options):
    done = subprocess.run(
        list(map(str, command)),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        start_new_session=True,
        timeout=900,
        **options,
    )
    if done.returncode:
        raise Failed(f"{' '.join(map(str, command))}\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout


def build(folder):
    """By way of the source archive, so that a file which that leaves out is missed."""
    builder = [UV, "build"] if UV else [sys.executable, "-m", "build"]
    run(*builder, "-o", folder, ROOT)
    return next(folder.glob("*.whl"))


class Environment:
    def __init__(self, folder, requirement):
        self.folder, self.programs = folder, folder / "venv/bin"
        python = self.programs / "python"
        if UV:
            run(UV, "venv", "--no-project", "--python", sys.executable, folder / "venv")
            run(UV, "pip", "install", "--python", python, requirement, cwd=folder)
        else:
            run(sys.executable, "-m", "venv", folder / "venv")
            run(python, "-m", "pip", "install", requirement, cwd=folder)
        for name in ("home", "work"):
            (folder / name).mkdir()

    def run(self, program, *arguments):
        home = str(self.folder / "home")
        variables = {"PATH": os.defpath, "HOME": home, "TMPDIR": home, "LANG": "C.UTF-8"}
        variables |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "ANTHROPIC_OPEN_TELEMETRY": "false"}
        return run(self.programs / program, *arguments, cwd=self.folder / "work", env=variables)

    def check_imports(self, extra):
        """Only the modules of another extra may fail to import."""
        excused = tuple(m for name, (needs, _) in EXTRAS.items() if name != extra for m in needs)
        failed = json.loads(self.run("python", "-c", IMPORT_ALL))
        if faults := {name: why for name, why in failed.items() if not name.startswith(excused)}:
            raise Failed("\n".join(f"{name}: {why}" for name, why in faults.items()))


def check_bare(environment):
    environment.check_imports(None)
    store = ["--store", environment.folder / "demo.db"]
    environment.run("gateway", "demo", "--fast", *store)
    environment.run("gateway", "audit", "report", *store)
    (environment.folder / "work/hook.yaml").write_text(environment.run("gateway", "hook", "policy"))
    environment.run("gateway", "test", "hook.yaml")
    for command in ("--help", "--version", "doctor", "schema"):
        environment.run("gateway", command)


def check_extra(environment, extra):
    environment.check_imports(extra)
    environment.run("python", "-c", SESSION + EXTRAS[extra][1])


def declared_extras():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    return list(project["optional-dependencies"])


def main(wanted):
    if unknown := set(wanted or declared_extras()) - set(EXTRAS):
        sys.exit(f"Add {', '.join(sorted(unknown))} to EXTRAS in {Path(__file__).name}.")
    failures = 0
    with tempfile.TemporaryDirectory(prefix="gateway-wheel-") as scratch:
        wheel = build(Path(scratch))
        for extra in [None, *(wanted or declared_extras())]:
            started, outcome = time.monotonic(), "ok"
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                try:
                    if extra:
                        check_extra(Environment(Path(folder), f"{wheel}[{extra}]"), extra)
                    else:
                        check_bare(Environment(Path(folder), wheel))
                except Failed as failure:
                    failures, outcome = failures + 1, f"FAILED\n{failure}"
            seconds = time.monotonic() - started
            print(f"{extra or 'no extras':14} {seconds:4.0f} s  {outcome}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
