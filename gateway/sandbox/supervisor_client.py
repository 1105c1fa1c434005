"""The host's end of one supervisor: starting it, taking the workers that it makes, stopping it."""

from __future__ import annotations

import contextlib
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
from gateway.sandbox import wire
from gateway.sandbox.config import SandboxConfig
from gateway.sandbox.denials import DenialExplainer
from gateway.sandbox.layout import GATEWAY_FOLDER, dependency_folders
from gateway.sandbox.scratch import remove_tree
from gateway.sandbox.worker_client import WorkerClient

# The supervisor is not confined, so it imports nothing from the project, where a tool may write.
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
_SLICE = 0.05


class SupervisorClient:
    def __init__(self, config: SandboxConfig, explainer: DenialExplainer) -> None:
        self._explainer = explainer
        self._output_limit = config.permissions.output
        self._scratch_root = f"{config.scratch_parent}/gateway-{os.urandom(8).hex()}"
        self._lock = threading.Lock()
        self._workers: weakref.WeakSet[WorkerClient] = weakref.WeakSet()
        self._ordered = (
            1  # workers on their way, or waiting in the link; the fork server comes first
        )
        self._claims = 0
        self.alive = True
        self._link, theirs = socket.socketpair()
        self._link.setblocking(False)
        arguments = [str(theirs.fileno()), self._scratch_root, GATEWAY_FOLDER]
        env = {
            name: config.env[name]
            for name in ("HOME", "PATH")
            if name not in dict(config.permissions.env)
        }
        env |= {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-u", "-c", _BOOTSTRAP, *arguments, *dependency_folders()],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                cwd="/",
                env={"LANG": "C.UTF-8", **env},
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the host, which decides what to end
            )
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError), self._process.stdin as pipe:
            pipe.write(pickle.dumps(config))

    def stock(self, spares: int) -> None:
        """Have this many workers forked ahead of time."""
        with self._lock:
            self._order(self._claims + spares)

    def _order(self, wanted: int) -> None:
        if (missing := wanted - self._ordered) > 0:
            self._ordered = wanted
            try:
                self._link.send(wire.NEW_WORKER * missing, getattr(socket, "MSG_NOSIGNAL", 0))
            except OSError:
                self.alive = False

    def take(self, deadline: float, caller: Caller) -> WorkerClient | None:
        """None if the supervisor has gone, or time or patience ran out."""
        with self._lock:
            self._claims += 1
            self._order(self._claims)
        try:
            while self.alive:
                if worker := self._receive():
                    return worker
                if caller.cancelled or time.monotonic() >= deadline:
                    break
                with contextlib.suppress(ValueError):  # another thread has closed the link
                    waiter = select.poll()
                    waiter.register(self._link, select.POLLIN)
                    waiter.poll(_SLICE * 1000)
            return None
        finally:
            with self._lock:
                self._claims -= 1

    def _receive(self) -> WorkerClient | None:
        with self._lock:
            try:
                _, descriptors, _, _ = socket.recv_fds(self._link, 1, 3)
            except BlockingIOError:
                return None
            except OSError:
                descriptors = []
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            if len(descriptors) < 3:
                for descriptor in descriptors:
                    os.close(descriptor)
                self.alive = False
                return None
            self._ordered -= 1
            worker = WorkerClient(descriptors, self._explainer, self._output_limit)
            self._workers.add(worker)
            return worker

    def is_running(self) -> bool:
        return self.alive and self._process.poll() is None

    def ask_to_stop(self) -> None:
        with self._lock, contextlib.suppress(OSError), self._link:
            self.alive = False
            self._link.shutdown(socket.SHUT_RDWR)

    def stop(self) -> None:
        self.ask_to_stop()
        try:
            self._process.wait(_STOP_TIMEOUT)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        remove_tree(self._scratch_root)

    def reset_after_fork(self) -> None:
        """In a fork of the host: let go of the parent's processes without touching them."""
        self.alive = False
        self._process.returncode = 0
        self._link.close()
        for worker in list(self._workers):
            worker.close()
