"""Patches the interpreter so that ordinary code runs with few grants. No patch is a defence."""

from __future__ import annotations

import ctypes
import errno
import importlib
import mmap
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec, SourceFileLoader, all_suffixes
from importlib.util import spec_from_file_location
from stat import S_ISREG
from types import ModuleType
from typing import Any

from gateway.sandbox import linux
from gateway.sandbox.config import Imports
from gateway.sandbox.variables import is_library_file


def _namespace(name: str, folders: Sequence[str]) -> ModuleSpec:
    spec = ModuleSpec(name, None, is_package=True)
    spec.submodule_search_locations = list(folders)
    return spec


class _HostModules:
    """Finds a module in the file where the host found it, even if the names do not match."""

    def __init__(self, imports: Imports) -> None:
        self._modules = imports.modules

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._modules:
            return None
        file, folders = self._modules[name]
        if file is None:
            return _namespace(name, folders or ())
        locations = None if folders is None else list(folders)
        return spec_from_file_location(name, file, submodule_search_locations=locations)


class _UnlistedFolder:
    """Finds modules in a folder that may not be listed."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def find_spec(self, name: str, target: Any = None) -> ModuleSpec | None:
        stem = os.path.join(self._folder, name.rpartition(".")[2])
        for base in (os.path.join(stem, "__init__"), stem):
            for suffix in all_suffixes():
                if os.path.isfile(base + suffix):
                    return spec_from_file_location(name, base + suffix)
        return _namespace(name, [stem]) if os.path.isdir(stem) else None


def import_like_the_host(imports: Imports) -> None:
    def finder_for(folder: str) -> Any:
        try:
            os.scandir(folder or ".").close()
        except PermissionError:
            return _UnlistedFolder(folder)
        except OSError:
            pass
        raise ImportError

    sys.dont_write_bytecode = True
    sys.path[:] = [*imports.path, *(entry for entry in sys.path if entry not in imports.path)]
    sys.meta_path.insert(0, _HostModules(imports))
    sys.path_hooks.insert(0, finder_for)
    for folder in imports.project_folders:
        sys.path_importer_cache.pop(folder, None)


def around_imports(
    watcher: Callable[[list[ModuleType]], AbstractContextManager[None]],
    library_roots: tuple[str, ...],
) -> None:
    """Run each import of the user's code inside the context manager `watcher`.

    `watcher` receives a list, to which each module is added as it is loaded.
    """
    execute = SourceFileLoader.exec_module
    loading: list[ModuleType] = []

    def exec_module(loader: SourceFileLoader, module: ModuleType) -> None:
        if is_library_file(str(loader.path), library_roots):
            return execute(loader, module)
        loading.append(module)
        if len(loading) > 1:
            return execute(loader, module)
        try:
            with watcher(loading):
                return execute(loader, module)
        finally:
            loading.clear()

    SourceFileLoader.exec_module = exec_module  # type: ignore[method-assign,assignment]


def hide_env_files(readable: Callable[[str], bool]) -> None:
    """Make an unreadable `.env` look absent. Loaders skip a missing file, but raise if denied."""
    real_stat = os.stat

    def stat(path: Any, **options: Any) -> os.stat_result:
        result = real_stat(path, **options)
        if not isinstance(path, int) and options.get("dir_fd") is None:
            text = os.fsdecode(path)
            name = os.path.basename(text)
            is_env_file = name.endswith(".env") or name.startswith(".env.")
            if is_env_file and S_ISREG(result.st_mode) and not readable(text):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        return result

    for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        supported.add(stat)
    os.stat = stat


def keep_semaphores_private() -> None:
    """Keep multiprocessing's locks in anonymous shared memory, because /dev/shm is not granted."""
    native: Any = importlib.import_module("_multiprocessing")
    real: Any = native.SemLock

    class SemLock(real):  # type: ignore[misc]
        def __new__(cls, kind: int, value: int, maximum: int, name: str, unlink: bool) -> Any:
            memory = mmap.mmap(-1, mmap.PAGESIZE)
            address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
            linux.checked(linux.libc.sem_init(ctypes.c_void_p(address), 1, value))
            lock = cls._rebuild(address, kind, maximum, None)
            lock.memory = memory
            return lock

    native.SemLock = SemLock
    if sys.version_info >= (3, 14):
        import multiprocessing

        # The default start method of Python 3.14 listens on a socket, which the sandbox denies.
        multiprocessing.set_start_method("fork")
