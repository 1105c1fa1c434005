"""The credentials in the working folder's secret files, to keep out of a command's output.

The sandbox can't leave a file out of a granted folder, and a failing test may print its settings.
"""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections.abc import Iterator

from gateway.base.masking import is_secret_name
from gateway.policy.library.secret_files import has_secret_name

_MAX_BYTES = 64 * 1024
_MAX_FILES = 32
_SETTING = re.compile(r"""(?<![\w.-])([\w.-]++)["']?[ \t]*+[=:][ \t]*+["']?(?=([^\s"']{8,500}))""")
_IN_URL = re.compile(r"://[^\s:/@]*+:([^\s/@]{8,}+)@")
_KEY_LINE = re.compile(r"^[A-Za-z0-9+/=]{40,}+(?=\r?$)", re.MULTILINE)
# A stand-in such as `postgres` is also an ordinary word of the project's.
_WORD = re.compile(r"[a-z]{,15}")


def folder_secrets() -> set[str]:
    found = set()
    for text in _secret_texts():
        settings = _SETTING.findall(text)
        found |= {v for name, v in settings if is_secret_name(name) or name.endswith("KEY")}
        found |= {*_IN_URL.findall(text), *_KEY_LINE.findall(text)}
    return {value for value in found if not _WORD.fullmatch(value)}


def _secret_texts() -> Iterator[str]:
    # By descriptor, so that the sandbox does not report a refusal here as the command's.
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        folder = os.open(".", os.O_RDONLY)
        stack.callback(os.close, folder)
        names = sorted(name for name in os.listdir(folder) if has_secret_name(f"/{name}"))
        for name in names[:_MAX_FILES]:
            with contextlib.suppress(OSError):
                if stat.S_ISREG(os.stat(name).st_mode):
                    file = os.open(name, os.O_RDONLY | os.O_NONBLOCK)
                    stack.callback(os.close, file)
                    yield os.read(file, _MAX_BYTES).decode(errors="replace")
