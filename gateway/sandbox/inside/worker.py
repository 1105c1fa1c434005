"""The worker: it loads the tools and serves their calls."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import operator
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING, Any

from gateway.base.failure import describe
from gateway.base.running import CallInfo, WithDict, encode_result, running_call
from gateway.sandbox import linux, variables, wire
from gateway.sandbox.config import SandboxConfig
from gateway.sandbox.inside import patches, unfinished
from gateway.sandbox.inside.denial_reporter import DenialReporter, watch_variables

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop
    from types import ModuleType


class Channel:
    """A worker's connection to the host."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._frames = wire.Frames(sys.maxsize)

    def send(self, data: bytes) -> None:
        sent = os.write(self.descriptor, data)
        while sent < len(data):
            sent += os.write(self.descriptor, memoryview(data)[sent:])

    def send_json(self, kind: bytes, value: Any) -> None:
        self.send(wire.frame(kind, json.dumps(value).encode()))

    def receive(self) -> tuple[bytes, bytes] | None:
        while data := os.read(self.descriptor, 65536):
            for message in self._frames.feed(data):
                return message
        return None

    def report_path(self, action: str, path: str) -> None:
        self.send_json(wire.DENIED_PATH, [action, path])

    def report_failure(self, error: BaseException) -> None:
        """Tell the host why the tools did not load, with the traceback's files and lines."""
        frames = traceback.extract_tb(error.__traceback__)
        places = [[frame.filename, frame.lineno or 0] for frame in frames[-50:]]
        failure = describe(error)
        self.send_json(wire.FAILED, [failure.name, failure.message[:2000], places])


class Tools:
    """The tools of a snapshot, loaded into this process."""

    def __init__(self, config: SandboxConfig) -> None:
        self._config = config
        self._loop: AbstractEventLoop | None = None
        unpickler = pickle.Unpickler(io.BytesIO(config.snapshot))
        self._handlers: list[Callable[..., Any]]
        self._handlers, self._setup, _argument_types = unpickler.load()
        variables.snapshot_classes[:] = unpickler.load()
        if isinstance(self._setup, str):
            module, _, name = self._setup.partition(":")
            self._setup = operator.attrgetter(name)(importlib.import_module(module))
        # Importing asyncio for each call is slow. Importing it always would slow every fork.
        if any(map(_is_async, (*self._handlers, self._setup))):
            importlib.import_module("asyncio")
        roots = config.imports.library_roots
        self._bindings = [variables.reachable(handler, roots) for handler in self._handlers]
        self._trackers = [variables.ChangeTracker(bindings) for bindings in self._bindings]
        self._imported_late = variables.ChangeTracker(())
        patches.around_imports(self._importing, roots)

    @contextlib.contextmanager
    def _importing(self, modules: list[ModuleType]) -> Iterator[None]:
        """Track the variables of modules that a call imports.

        Changes made by the import itself are not reported, since the next worker makes them again.
        """
        trackers = (*self._trackers, self._imported_late)
        untouched = [tracker.tokens.keys() - tracker.changed() for tracker in trackers]
        yield
        for tracker, bindings in zip(trackers, untouched, strict=True):
            tracker.watch(bindings)
        for module in modules:
            finder = variables.VariableFinder(self._config.imports.library_roots, vars(module))
            self._imported_late.watch(finder.run(module))

    def imported_values(self) -> dict[str, int]:
        """Return digests of the tools' globals, for the host to compare with its own values.

        Values that came from `env` are left out, because they are meant to differ.
        """
        granted = [value for _, value in self._config.permissions.env]
        globals_ = {
            f"{binding.module}:{binding.name}": binding.value()
            for bindings in self._bindings
            for binding in bindings
            if binding.module in self._config.imports.modules
        }
        return {
            key: digest
            for key, value in globals_.items()
            if not (isinstance(value, str) and value in granted)
            and (digest := variables.plain_digest(value)) is not None
        }

    def set_up(self) -> None:
        if self._setup is None:
            return
        self._finish(self._setup())
        # Setup runs again in the next worker, so its changes are never lost. Keep tracking the
        # plain data that it built, but not pools and clients, which change their own state.
        for tracker in (*self._trackers, self._imported_late):
            for binding in tracker.changed():
                del tracker.tokens[binding]
                if variables.fingerprint(binding.value())[1]:
                    tracker.watch([binding])

    def is_unchanged(self) -> bool:
        """Return whether a new worker would have the same variables as this one."""
        trackers = (*self._trackers, self._imported_late)
        return not any(tracker.changed() for tracker in trackers) and all(
            variables.fingerprint(binding.value())[1]
            for tracker in trackers
            for binding in tracker.tokens
        )

    def answer(self, request: bytes, channel: Channel) -> bytes:
        """Run one call. Returns the frames that end it."""
        try:
            stream = io.BytesIO(request)
            index, call, confirm, compare = pickle.load(stream)
            arguments = pickle.load(stream)
        except BaseException as error:
            return _failure(wire.BAD_ARGUMENTS, error)
        if confirm:
            channel.send(wire.frame(wire.STARTED))
        running_call.set(CallInfo(*call))
        threads = unfinished.running_threads()
        reply = self._call(self._handlers[index], arguments, threads)
        if self._config.permissions.mode == "fresh" and self._is_still_working(threads):
            reply = wire.frame(wire.UNFINISHED) + reply
        if compare and (changed := self._trackers[index].changed() + self._imported_late.changed()):
            labels = json.dumps([binding.label for binding in changed[:50]])
            return wire.frame(wire.CHANGED, labels.encode()) + reply
        return reply

    def _is_still_working(self, earlier_threads: set[Any]) -> bool:
        roots = self._config.imports.library_roots
        threads = unfinished.running_threads() - earlier_threads
        return any(unfinished.is_users_work(thread, roots) for thread in threads) or (
            self._loop is not None and unfinished.has_users_task(self._loop, roots)
        )

    def _call(
        self, handler: Callable[..., Any], arguments: dict[str, Any], earlier_threads: set[Any]
    ) -> bytes:
        try:
            try:
                value = self._finish(handler(**arguments))
                if self._config.permissions.mode == "fresh":
                    unfinished.await_threads(earlier_threads, self._config.imports.library_roots)
            finally:
                unfinished.flush_files()
        except BaseException as error:
            return _failure(wire.RAISED, error)
        try:
            return wire.frame(wire.RETURNED, encode_result(value))
        except ValueError as error:
            return wire.frame(wire.UNRETURNABLE, str(error)[:2000].encode(errors="replace"))

    def _finish(self, value: Any) -> Any:
        if not hasattr(type(value), "__await__"):
            return value
        # Keep one loop for the worker's life, because async clients are tied to their loop.
        if self._loop is None:
            import asyncio

            self._loop = asyncio.new_event_loop()
            asyncio.set_event_loop(self._loop)
        return self._loop.run_until_complete(_awaited(value))

    def warm_up(self) -> None:
        """Run a dummy call, so that a spare worker copies the memory pages before a real call."""
        arguments = pickle.load(io.BytesIO(pickle.dumps({"text": "a", "number": 1.5})))
        threads = unfinished.running_threads()
        self._call(dict, arguments, threads)
        self._is_still_working(threads)
        self._imported_late.changed()
        running_call.set(CallInfo("", "", "", 0))
        for _ in wire.Frames(0).feed(wire.frame(wire.CALL)):
            _flush()


def _is_async(handler: Any) -> bool:
    handler = handler.method if isinstance(handler, WithDict) else handler
    forms = (handler, inspect.unwrap(handler), type(handler).__call__)
    return any(map(inspect.iscoroutinefunction, forms))


async def _awaited(value: Awaitable[Any]) -> Any:
    return await value


def _failure(kind: bytes, error: BaseException) -> bytes:
    fields = dataclasses.asdict(describe(error))
    return wire.frame(kind, json.dumps(fields, default=str).encode())


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def serve(
    config: SandboxConfig,
    tools: Tools | None,
    channel: Channel,
    reporter: DenialReporter | None,
    scratch: str,
) -> None:
    """Serve calls until the channel closes. If `tools` is None, this worker loads them first."""
    pid = os.getpid()
    if reporter:
        reporter.report = channel.report_path
    try:
        values = None
        if tools is None or config.permissions.setup:
            linux.set_batch_scheduling(False)  # threads that start now would inherit the policy
        if tools is None:
            tools = Tools(config)
            values = tools.imported_values()
        tools.set_up()
    except BaseException as error:
        channel.report_failure(error)
        return
    missed = watch_variables(config.imports.library_roots)
    tools.warm_up()
    linux.set_batch_scheduling(False)
    channel.send(wire.frame(wire.READY, json.dumps({"values": values}).encode() if values else b""))
    while message := channel.receive():
        kind, request = message
        if kind == wire.IS_UNCHANGED:
            channel.send(wire.frame(wire.IS_UNCHANGED, b"1" if tools.is_unchanged() else b""))
            continue
        if reporter:
            reporter.seen.clear()
        reply = tools.answer(request, channel)
        if reporter:
            reporter.explain_databases(reply)
        _flush()
        if os.getpid() != pid:
            return  # the tool forked, and this is its child
        while missed:
            channel.send(wire.frame(wire.MISSED_VARIABLE, missed.pop().encode()))
        if config.permissions.mode == "fresh":
            channel.send(wire.frame(wire.SCRATCH_USED) + reply if _has_files(scratch) else reply)
            # Wait to be killed. Exiting would occupy the core on which the host has just woken.
            channel.receive()
            return
        channel.send(reply)


def exec_program(command: tuple[str, ...], channel: Channel) -> None:
    """Once the host is ready, execute a program with the channel as its stdin and stdout."""
    linux.set_batch_scheduling(False)
    channel.send(wire.frame(wire.READY))
    if not os.read(channel.descriptor, 1):
        os._exit(1)
    for standard in (0, 1):
        os.dup2(channel.descriptor, standard)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execv(command[0], command)
    except OSError as error:
        os.write(2, os.fsencode(f"{command[0]}: {error.strerror}\n"))
        os._exit(126)


def _has_files(folder: str) -> bool:
    try:
        return bool(os.listdir(folder))
    except OSError:
        return True
