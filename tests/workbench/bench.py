"""A small shop, and the workbench's commands run in this process."""

import io
import json
import sys
import textwrap
from typing import NamedTuple

import pytest

from gateway.cli.app import run_app

TOOLS = '''
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

Id = Annotated[str, Field(max_length=20)]


def _ran():
    (Path(__file__).parent / "ran").touch()


def get_order(order_id: Id):
    """Look an order up."""
    _ran()


def refund(
    order_id: Id,
    amount: Annotated[float, Field(gt=0, le=5000)],
    speed: Literal["slow", "fast"] = "slow",
    boxes: Annotated[int, Field(ge=0, le=9)] | None = None,
):
    """Pay money back."""
    _ran()


def send_mail(to: Id, password: Id = ""):
    """Send a message."""
    _ran()
'''
HEAD = """\
version: 1
name: shop
sources: [{python: tools.py}]
defaults: {sandbox: {mode: warm}}
"""


class Done(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def objects(self):
        return [json.loads(line) for line in self.out.splitlines()]


class Bench:
    def __init__(self, folder, monkeypatch, capsys):
        self.folder, self._monkeypatch, self._capsys = folder, monkeypatch, capsys

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
        return path

    def policy(self, text, head=HEAD):
        self.write("tools.py", TOOLS)
        return self.write("policy.yaml", head + textwrap.dedent(text).lstrip("\n"))

    def line_of(self, words):
        lines = (self.folder / "policy.yaml").read_text(encoding="utf-8").splitlines()
        return next(number for number, line in enumerate(lines, 1) if words in line)

    def run(self, *arguments, typed=""):
        self._monkeypatch.setattr(sys, "argv", ["gateway", *map(str, arguments)])
        self._monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed.encode())))
        with pytest.raises(SystemExit) as ended:
            run_app()
        return Done(ended.value.code, *self._capsys.readouterr())


@pytest.fixture
def bench(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return Bench(tmp_path, monkeypatch, capsys)
