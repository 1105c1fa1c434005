"""The built-in tool run_command."""

import contextlib
import os
import re
import selectors
import shutil
import stat
import subprocess
import time
from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from gateway.base.errors import ToolError
from gateway.base.masking import Masker, is_secret_name
from gateway.builtin.disk import MAX_OUTPUT
from gateway.policy.library.secret_files import has_secret_name

_HALF = MAX_OUTPUT // 2
_POLL_SECONDS = 0.05
_LINGER_SECONDS = 0.5

_MAX_SECRET_FILE_BYTES = 64 * 1024
_MAX_SECRET_FILES = 32
_SETTING = re.compile(r"""(?<![\w.-])([\w.-]++)["']?[ \t]*+[=:][ \t]*+["']?(?=([^\s"']{8,500}))""")
_IN_URL = re.compile(r"://[^\s:/@]*+:([^\s/@]{8,}+)@")
_KEY_LINE = re.compile(r"^[A-Za-z0-9+/=]{40,}+(?=\r?$)", re.MULTILINE)
# A placeholder password such as `postgres` is also an ordinary word, so it is not masked.
_WORD = re.compile(r"[a-z]{,15}")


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
    masker = Masker(_folder_secrets())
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
    """Read the output until the shell exits, even if a background child holds the pipe open."""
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


def _folder_secrets() -> set[str]:
    """Return the credentials in the working folder's secret files, to mask in the output.

    The sandbox can't exclude one file of a granted folder, and a failing test may print a file.
    """
    found = set()
    for text in _secret_texts():
        settings = _SETTING.findall(text)
        found |= {v for name, v in settings if is_secret_name(name) or name.endswith("KEY")}
        found |= {*_IN_URL.findall(text), *_KEY_LINE.findall(text)}
    return {value for value in found if not _WORD.fullmatch(value)}


def _secret_texts() -> Iterator[str]:
    # List the folder by descriptor, so that the sandbox does not blame the command for a denial.
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        folder = os.open(".", os.O_RDONLY)
        stack.callback(os.close, folder)
        names = sorted(name for name in os.listdir(folder) if has_secret_name(f"/{name}"))
        for name in names[:_MAX_SECRET_FILES]:
            with contextlib.suppress(OSError):
                if stat.S_ISREG(os.stat(name).st_mode):
                    file = os.open(name, os.O_RDONLY | os.O_NONBLOCK)
                    stack.callback(os.close, file)
                    yield os.read(file, _MAX_SECRET_FILE_BYTES).decode(errors="replace")
