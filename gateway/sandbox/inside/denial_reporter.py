"""Reports what a tool is denied silently: paths that Landlock blocks, and missing variables."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

from gateway.sandbox.config import Access, is_within
from gateway.sandbox.variables import is_library_file

_MAX_REPORTS = 20
_MAX_PATH = 1024  # the time to check a path grows with the square of its depth
_CREDENTIALS = ("KEY", "TOKEN", "SECRET", "PASSWORD")
_LOOK_UPS = ("os", "collections.abc", "_collections_abc")
_SQLITE_FAULTS = (b"attempt to write a readonly database", b"unable to open database file")
# For each audit event: the action, and the indexes of the path and the dir_fd in its arguments.
_EVENTS: dict[str, tuple[tuple[str, int, int | None], ...]] = {
    "open": (("read", 0, None),),
    "os.listdir": (("list", 0, None),),
    "os.scandir": (("list", 0, None),),
    "os.mkdir": (("create", 0, 2),),
    "os.remove": (("remove", 0, 1),),
    "os.rmdir": (("remove", 0, 1),),
    "os.rename": (("remove", 0, 2), ("write", 1, 3)),
    "os.link": (("create", 1, 3),),
    "os.symlink": (("create", 1, 2),),
    "os.truncate": (("write", 0, None),),
    "sqlite3.connect": (("read", 0, None), ("create", 0, None)),
    "subprocess.Popen": (("run", 0, None),),
}


class DenialReporter:
    def __init__(self, access: Access, own_folders: set[str]) -> None:
        self.access = access
        self.own_folders = own_folders
        self.report: Callable[[str, str], None] | None = None
        self.seen: set[tuple[str, str]] = set()
        self._databases: set[str] = set()  # readable files whose journal can't be written

    def allows(self, action: str, path: str) -> bool:
        return is_within(path, self.own_folders) or self.access.allows(action, path)

    def may_read(self, path: str) -> bool:
        return self.allows("read", os.path.realpath(path))

    def install(self) -> None:
        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event in _EVENTS and self.report and len(self.seen) < _MAX_REPORTS:
                try:
                    self._check_event(event, arguments, self.report)
                except (OSError, ValueError, TypeError, IndexError):
                    return  # the audited call will fail too, with a better message

        sys.addaudithook(hook)

    def explain_databases(self, reply: bytes) -> None:
        """If the reply holds a SQLite write error, report the databases that may have caused it.

        SQLite's message does not name the file, and the error comes only with the first write.
        """
        if self._databases and self.report and any(words in reply for words in _SQLITE_FAULTS):
            for path in self._databases:
                self.report("write beside", path)

    def _note_database(self, path: str) -> None:
        path = os.path.realpath(path)
        cramped = not self.allows("write", os.path.dirname(path))
        if len(self._databases) < _MAX_REPORTS and self.allows("read", path) and cramped:
            self._databases.add(path)

    def _check_event(
        self, event: str, arguments: tuple[Any, ...], report: Callable[[str, str], None]
    ) -> None:
        for action, place, folder_place in _EVENTS[event]:
            if isinstance(arguments[place], int):
                return
            path = os.fsdecode(arguments[place] or ".")
            relative = not os.path.isabs(path)
            if relative and folder_place is not None and arguments[folder_place] not in (-1, None):
                continue
            if event == "open":
                # The event for os.open does not say which folder a relative path starts from.
                if path.endswith(".pyc") or (relative and arguments[1] is None):
                    return
                if arguments[1] is not None and os.path.isdir(path):
                    return  # open() fails on a folder anywhere
                if arguments[2] & (os.O_WRONLY | os.O_RDWR):
                    action = "write"
            elif (
                (event == "sqlite3.connect" and path.startswith((":memory:", "file:")))
                or (event == "sqlite3.connect" and not arguments[place])
                or (action == "run" and "/" not in path)
                or (action == "list" and _is_import_system(sys._getframe(2)))
            ):
                return
            if event == "sqlite3.connect":
                self._note_database(path)
            refused = self._denial(action, path)
            if refused and refused not in self.seen:
                self.seen.add(refused)
                report(*refused)

    def _denial(self, action: str, path: str) -> tuple[str, str] | None:
        """Return the denied action and path, if the action would work outside the sandbox."""
        if len(os.path.abspath(path)) > _MAX_PATH:
            return None
        if action == "remove":
            folder, name = os.path.split(os.path.abspath(path))
            path = os.path.join(os.path.realpath(folder), name)
        else:
            path = os.path.realpath(path)
        changes = action in ("write", "create", "remove")
        if self.allows("write" if changes else action, path):
            return None
        if os.path.lexists(path):
            return None if action == "create" else (action, path)
        if action in ("write", "create") and os.path.isdir(os.path.dirname(path)):
            return "create", path
        return None


def watch_variables(library_roots: tuple[str, ...]) -> set[str]:
    """Return a set that collects the environment variables that the user's code fails to find.

    Libraries look for many optional variables, so their look-ups count only for credentials.
    """
    environment = type(os.environ)
    look_up = environment.__getitem__
    missed: set[str] = set()

    def __getitem__(self: Any, name: Any) -> Any:
        try:
            return look_up(self, name)
        except KeyError:
            is_name = isinstance(name, str) and name.isidentifier() and len(name) < 200
            if is_name and len(missed) < _MAX_REPORTS:
                frame = sys._getframe(1)
                while frame.f_back and frame.f_globals.get("__name__") in _LOOK_UPS:
                    frame = frame.f_back
                is_own = not is_library_file(frame.f_code.co_filename, library_roots)
                if is_own or name.endswith(_CREDENTIALS):
                    missed.add(name)
            raise

    environment.__getitem__ = __getitem__  # type: ignore[method-assign]
    return missed


def _is_import_system(frame: Any) -> bool:
    module = str(frame.f_globals.get("__name__"))
    return module.startswith(("importlib", "_frozen_importlib", f"{__package__}."))
