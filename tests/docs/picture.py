"""Remakes the README's picture from the real prompt: python -m tests.docs.picture

Needs tmux and Chromium.
"""

import contextlib
import io
import shutil
import subprocess
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright
from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

from tests.adapters.loopback import calls, says
from tests.docs.pages import examples
from tests.docs.reader import Reader
from tests.support import ROOT, eventually

TERMINAL = """<body style="margin:0"><pre style="display:inline-block;margin:0;padding:18px 22px;
font:14px/1.45 'DejaVu Sans Mono';color:{foreground};background:{background}">{code}</pre>"""


def prompt_on_screen(reader):
    """The README's agent, in a terminal, when its model asks for a refund of 180."""
    blocks = {one.language: one.text for one in examples("README.md")}
    reader.write("policy.yaml", blocks["yaml"])
    lines = [line[1:] for line in blocks["diff"].splitlines() if not line.startswith("-")]
    reader.write("agent.py", "\n".join(lines))
    reader.model.play(calls(("refund", {"order_id": "A7", "amount": 180})), says("Done."))

    def tmux(*words):
        command = ["tmux", "-S", reader.root / "tmux", *words]
        return subprocess.check_output(command, text=True)

    tmux("new-session", "-d", "-x", "84", "-y", "30", "echo '$ python agent.py'; python agent.py")
    try:
        eventually(lambda: "Approve?" in tmux("capture-pane", "-p"), seconds=90)
        return tmux("capture-pane", "-p", "-e").rstrip()
    finally:
        tmux("kill-session")


def as_html(screen):
    console = Console(record=True, file=io.StringIO(), width=200)
    console.print(Text.from_ansi(screen), end="")
    return console.export_html(theme=MONOKAI, code_format=TERMINAL, inline_styles=True)


def main():
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        reader = Reader(Path(folder), stack)
        reader.sh(f"GATEWAY_STORE={folder}/state/gateway.db ANTHROPIC_OPEN_TELEMETRY=false")
        screen = as_html(prompt_on_screen(reader))
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(
                executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
            )
            page = browser.new_page()
            page.set_content(screen)
            page.locator("pre").screenshot(path=ROOT / "docs/approval-prompt.png")


if __name__ == "__main__":
    main()
