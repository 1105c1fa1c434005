"""run_command."""

import os
import selectors
import shutil
import subprocess
import time
from typing import Annotated

from pydantic import Field

from gateway.base.errors import ToolError
from gateway.base.masking import Masker
from gateway.builtin.disk import MAX_OUTPUT
from gateway.builtin.hiding import folder_secrets

_HALF = MAX_OUTPUT // 2
_POLL_SECONDS = 0.05
_LINGER_SECONDS = 0.5


def run_command(command: Annotated[str, Field(min_length=1, max_length=32_000)]) -> str:
    """Run a bash command in the working folder, and return its output and exit code.

    Each call starts a new shell with no input. Long output loses its middle. Programs left in the
    background do not outlive the call.

    Args:
        command: The command line. Start it with `cd FOLDER &&` to run it elsewhere.
    """
    bash = shutil.which("bash", path=os.defpath) or shutil.which("bash")
    if not bash:
        raise ToolError("bash is not installed.")
    # The rules judged this text alone: -p stops bash from taking start-up files, functions and
    # options from the environment, and without PWD it starts from the resolved folder.
    environment = {name: value for name, value in os.environ.items() if name != "PWD"}
    masker = Masker(folder_secrets())
    try:
        process = subprocess.Popen(
            [bash, "--norc", "-p", "-c", "--", command],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment,
        )
    except OSError as error:
        raise ToolError(f"bash did not start: {error.strerror}.") from error
    with process:
        output: str = masker.for_model(_collect(process))
    code = process.returncode
    ending = f"[Exit code {code}.]" if code >= 0 else f"[Ended by signal {-code}.]"
    return f"{output}\n{ending}" if output and not output.endswith("\n") else output + ending


def _collect(process: "subprocess.Popen[bytes]") -> str:
    """Read until the shell has gone, even if a child that it left behind holds the pipe open."""
    assert process.stdout
    kept = bytearray()
    dropped = 0
    give_up = float("inf")
    with selectors.DefaultSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ)
        while time.monotonic() < give_up:
            if process.poll() is not None:
                give_up = min(give_up, time.monotonic() + _LINGER_SECONDS)
            if not selector.select(_POLL_SECONDS):
                continue
            # One read takes all that the pipe holds.
            piece = os.read(process.stdout.fileno(), 1024 * 1024)
            if not piece:
                break
            kept += piece
            excess = max(0, len(kept) - MAX_OUTPUT)
            del kept[_HALF : _HALF + excess]
            dropped += excess
    if dropped:
        kept[_HALF:_HALF] = f"\n[Cut: {dropped:,} bytes are left out here.]\n".encode()
    return kept.decode(errors="replace").replace("\0", "\\0")
