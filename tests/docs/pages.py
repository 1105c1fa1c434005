"""The project's Markdown pages, and the examples on them."""

import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

from tests.support import ROOT

_MARKDOWN = MarkdownIt("commonmark").enable("table")


@dataclass
class Example:
    """A code block or, of a shell block, one command."""

    line: int
    language: str
    text: str
    shown: str = ""  # what a `console` block shows the command to print


def pages():
    for folder, folders, files in os.walk(ROOT):
        folders[:] = sorted(name for name in folders if _is_ours(Path(folder, name)))
        paths = (Path(folder, name) for name in sorted(files) if name.endswith(".md"))
        yield from (path.relative_to(ROOT).as_posix() for path in paths)


def _is_ours(folder):
    return not folder.name.startswith(".") and not (folder / "pyvenv.cfg").exists()


def tokens(page):
    return _MARKDOWN.parse((ROOT / page).read_text(encoding="utf-8"))


def inline(page, kind):
    return [child for token in tokens(page) for child in token.children or () if child.type == kind]


def examples(page):
    found = []
    for token in tokens(page):
        if token.type in ("fence", "code_block"):
            language, line = token.info.strip() or "text", token.map[0] + 2
            if language in ("sh", "bash", "shell", "console"):
                found += commands(token.content, line, prompted=language == "console")
            else:
                found.append(Example(line, language, token.content))
    return found


def commands(text, first_line, *, prompted):
    found = []
    for number, line in enumerate(text.splitlines(), first_line):
        if found and _is_unfinished(found[-1].text):
            found[-1].text += f"\n{line}"
        elif prompted and not line.startswith("$ "):
            assert found, f"line {number}: a `console` block starts with `$ `"
            found[-1].shown += f"{line}\n"
        elif line.strip() and not line.startswith("#"):
            found.append(Example(number, "sh", line.removeprefix("$ ")))
    return found


def _is_unfinished(command):
    if not re.search(r"""['"\\|&(]|<<|^(for|while|if)\b""", command):
        return False
    parsed = subprocess.run(["bash", "-n"], input=command, text=True, capture_output=True)
    return command.endswith("\\") or bool(parsed.stderr)
