"""The host's connection to a supervisor: it starts and stops it, and takes workers from it."""

from __future__ import annotations

import contextlib
import errno
import os
import pickle
import select
import socket
import subprocess
import sys
import threading
import time
import weakref

from gateway.base.caller import Caller
from gateway.base.forks import on_fork
from gateway.sandbox import wire
from gateway.sandbox.config import SandboxConfig
from gateway.sandbox.denials import DenialExplainer
from gateway.sandbox.layout import GATEWAY_FOLDER, dependency_folders
from gateway.sandbox.scratch import remove_tree
from gateway.sandbox.worker_client import NO_SIGPIPE, WorkerClient

# The supervisor is not confined, so it must import nothing from the project: tools may write there.
_BOOTSTRAP = """\
import importlib.util, sys
_, link, scratch, home, *folders = sys.argv
sys.path += [folder for folder in folders if folder not in sys.path]
spec = importlib.util.spec_from_file_location("gateway", home + "/__init__.py")
spec.loader.exec_module(sys.modules.setdefault("gateway", importlib.util.module_from_spec(spec)))
from gateway.sandbox.supervisor.main import main
main(int(link), scratch)
"""
_STOP_TIMEOUT = 10.0


class SupervisorClient:
    """Starts a supervisor process. The first "worker" that it sends is its fork server."""

    def __init__(
        self, config: SandboxConfig, explainer: DenialExplainer, granted_inodes: list[int | None]
    ) -> None:
        self.granted_inodes = granted_inodes
        self.alive = True
        self.stopping = False
        self._explainer = explainer
        self._output_limit = config.permissions.output
        self._scratch_root = f"{config.scratch_parent}/gateway-{os.urandom(8).hex()}"
        self._lock = threading.RLock()  # a finalizer may call `stop` on a thread that holds it
        self._workers: weakref.WeakSet[WorkerClient] = weakref.WeakSet()
        self._fork_server: WorkerClient | None = None
        self._requested = 1  # workers that the supervisor has been asked for, and nobody has taken
        self._takers = 0  # callers that are waiting for a worker
        self._link, theirs = socket.socketpair()
        self._link.setblocking(False)
        try:
            with theirs:
                self._process = _spawn(config, theirs.fileno(), self._scratch_root)
        except BaseException:
            self._link.close()
            raise
        on_fork(self, SupervisorClient._detach)
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError), self._process.stdin as pipe:
            pipe.write(pickle.dumps(config))

    def request_workers(self, spares: int = 0) -> None:
        """Have a worker forked for each caller that waits for one, and `spares` more."""
        with self._lock:
            if (missing := self._takers + spares - self._requested) > 0:
                self._requested += missing
                try:
                    self._link.send(wire.NEW_WORKER * missing, NO_SIGPIPE)
                except OSError:
                    self.alive = False

    async def take_worker(self, deadline: float, caller: Caller) -> WorkerClient | None:
        """Return a new worker, or None after the deadline, cancellation or the supervisor's end."""
        with self._lock:
            self._takers += 1
            self.request_workers()
        try:
            while self.alive:
                if worker := self._receive():
                    return worker
                if caller.cancelled or (left := deadline - time.monotonic()) <= 0:
                    break
                await self._wait_for_link(left, caller)
            return None
        finally:
            with self._lock:
                self._takers -= 1

    async def _wait_for_link(self, timeout: float, caller: Caller) -> None:
        # Each caller waits on a copy of the descriptor. An event loop allows only one reader for
        # a descriptor, and another thread may close the original.
        with self._lock:
            if not self.alive:
                return
            copy = self._link.dup()
        with copy:
            await caller.wait_for_io({copy.fileno(): select.POLLIN}, timeout)

    def _receive(self) -> WorkerClient | None:
        with self._lock:
            try:
                message, descriptors, _, _ = socket.recv_fds(self._link, 1, 3)
            except BlockingIOError:
                return None
            except OSError:
                message = b""
            if not message:
                self.alive = False
                return None
            self._requested -= 1
            if len(descriptors) < 3:  # the kernel drops those that this process has no room for
                for descriptor in descriptors:
                    os.close(descriptor)
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            worker = WorkerClient(descriptors, self._explainer, self._output_limit)
            self._workers.add(worker)
            return worker

    def keep_open(self, fork_server: WorkerClient) -> None:
        """Keep the fork server's descriptors open until the supervisor stops."""
        with self._lock:
            self._fork_server = fork_server
            if self.stopping:
                fork_server.close()

    def is_running(self) -> bool:
        return self.alive and self._process.poll() is None

    def ask_to_stop(self) -> None:
        """Close the link, which makes the supervisor end all its processes. Does not wait."""
        with self._lock, contextlib.suppress(OSError), self._link:
            self.alive, self.stopping = False, True
            if self._fork_server:
                self._fork_server.close()
            self._link.shutdown(socket.SHUT_RDWR)

    def stop(self) -> None:
        """Block until the supervisor, its processes and its scratch folders are gone."""
        self.ask_to_stop()
        try:
            self._process.wait(_STOP_TIMEOUT)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        remove_tree(self._scratch_root)

    def _detach(self) -> None:
        """In a forked child, close the inherited descriptors. The parent's processes run on."""
        self.alive = False
        self._process.returncode = 0
        self._link.close()
        for worker in list(self._workers):
            worker.close()


def _spawn(config: SandboxConfig, link: int, scratch_root: str) -> subprocess.Popen[bytes]:
    granted = dict(config.permissions.env)
    env = {name: config.env[name] for name in ("HOME", "PATH") if name not in granted}
    env |= {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
    arguments = [str(link), scratch_root, GATEWAY_FOLDER, *dependency_folders()]
    return subprocess.Popen(
        [sys.executable, "-I", "-u", "-c", _BOOTSTRAP, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        cwd="/",
        env={"LANG": "C.UTF-8", **env},
        pass_fds=[link],
        start_new_session=True,  # only the host gets Ctrl-C, and it decides what to end
    )
