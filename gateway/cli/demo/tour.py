"""The demo from start to end: set up, play the scenes, then show and verify the record."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from gateway.api.gateway import Gateway
from gateway.approval.prompt import card, default_approver
from gateway.approval.request import Answer, Approver, Request
from gateway.audit.calls import calls
from gateway.audit.verify import verify
from gateway.base.errors import SandboxError
from gateway.cli.audit import print_calls
from gateway.cli.common import FINDING, fail
from gateway.cli.demo.chat import Chat, Stage
from gateway.cli.demo.folder import POLICY, copy_shop
from gateway.cli.demo.script import SCENES, Scene
from gateway.store import Store, StoreLocation

_FINE = 0


def give_tour(store: Path | None, *, fast: bool) -> int:
    """Return the exit status, which is 1 if a scene did not end as expected."""
    # The story shows what the sandbox refuses, so a warning would only repeat it.
    os.environ.setdefault("GATEWAY_LOG", "error")
    stage = Stage(paced=sys.stdout.isatty() and not fast)
    # With both streams redirected, whoever has the terminal is not following the story.
    prompt = default_approver() if os.isatty(0) or os.isatty(1) else None
    approver = partial(_ask_the_reader, stage, prompt) if prompt else partial(_approve, stage)
    with (
        _shop(store, approver) as (gateway, folder),
        contextlib.closing(Store(gateway.store, create=False)) as log,
    ):
        _introduce(stage, attended=prompt is not None)
        chat = Chat(gateway.session("support"), log, stage, folder)
        went_well = [_play(stage, chat, number, scene) for number, scene in enumerate(SCENES, 1)]
        went_well.append(_show_record(stage, log))
    _point_onwards(stage, folder, gateway.store)
    return _FINE if all(went_well) else FINDING


@contextlib.contextmanager
def _shop(store: Path | None, approver: Approver) -> Iterator[tuple[Gateway, Path]]:
    with contextlib.ExitStack() as unless_started:
        try:
            folder = Path(tempfile.mkdtemp(prefix="gateway-demo-")).resolve()
            unless_started.callback(shutil.rmtree, folder, ignore_errors=True)
            copy_shop(folder)
        except OSError as error:
            fail(f"The demo can't copy the shop to a temporary folder: {error}")
        try:
            gateway = Gateway(folder / POLICY, store=store or folder / "demo.db", approver=approver)
        except SandboxError as error:
            fail(f"The demo runs its tools in the real sandbox, which can't start here.\n{error}")
        unless_started.pop_all()
    with gateway:
        yield gateway, folder


def _introduce(stage: Stage, *, attended: bool) -> None:
    stage.note("tool-gateway demo: a tea shop's support chat", "bold")
    stage.gap()
    stage.note(
        "The model and the customer are scripted, so this needs no key and no network. "
        "The rest is real: the policy, the sandbox, the budgets and the audit log."
    )
    if attended:
        stage.note("You are the supervisor, and will be asked about one refund.")
    else:
        stage.note("There is no terminal to ask at, so the approver's answers are scripted too.")


def _play(stage: Stage, chat: Chat, number: int, scene: Scene) -> bool:
    stage.heading(f"{number}. {scene.title}")
    stage.note(scene.setting)
    stage.gap()
    chat.outcomes.clear()
    scene.play(chat)
    statuses = tuple(outcome.status for outcome in chat.outcomes)
    if scene.expected is None or statuses == scene.expected:
        return True
    expected, found = ", ".join(scene.expected), ", ".join(statuses)
    stage.note(f"That went wrong: it should have ended {expected}, not {found}.", "bold red")
    return False


def _ask_the_reader(stage: Stage, prompt: Approver, request: Request) -> object:
    answer = prompt(request)
    stage.gap()
    return answer


def _approve(stage: Stage, request: Request) -> Answer:
    stage.line("Gateway", "A person at a terminal would be asked to approve this:")
    stage.gap()
    for row in card.call(request, stage.width - 4):
        stage.verbatim(f"    {row.text}")
    stage.gap()
    stage.line("Approver", "yes (a scripted answer)")
    return Answer(True, by="the demo's script")


def _show_record(stage: Stage, log: Store) -> bool:
    stage.heading(f"{len(SCENES) + 1}. The audit trail")
    stage.note("Every call is on record, whether it ran or not.")
    stage.gap()
    print_calls(calls(log))
    stage.gap()
    verdict = verify(log)
    if verdict.fault:
        stage.note(f"Verification failed. {verdict.fault}", "bold red")
    else:
        stage.note(f"Verified: the hash chain of all {verdict.records} records is intact.", "green")
    return not verdict.fault


def _point_onwards(stage: Stage, folder: Path, store: StoreLocation) -> None:
    stage.gap()
    stage.note("The policy behind all this:")
    stage.verbatim(f"  {folder / POLICY}")
    stage.note("Review the calls (put `show ID` or `verify` in place of `list` for more):")
    stage.verbatim("  " + shlex.join([*_own_command(), "audit", "list", "--store", str(store)]))


def _own_command() -> list[str]:
    """Return the whole path, since a launcher such as make may have its own PATH."""
    program = Path(os.path.abspath(sys.argv[0]))
    if program.name == "gateway" and program.is_file():
        return [str(program)]
    return [sys.executable, "-m", "gateway"]
