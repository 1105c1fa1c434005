"""A real PostgreSQL server on loopback, in a folder of its own."""

import itertools
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import psycopg

KEY = "5e" * 32
PASSWORD = "only-for-this-test-server"


def programs():
    """The folder with the server's programs, or None."""
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda p: p.parts[-3])
    initdb = shutil.which("initdb") or (found[-1] if found else None)
    return initdb and Path(initdb).resolve().parent


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Server:
    """A context manager. `settings` go on the server's command line."""

    def __init__(self, **settings):
        self.port, self._process, self._schemas = free_port(), None, itertools.count(1)
        self._settings = {"max_connections": 300, "unix_socket_directories": "", **settings}
        self.url = f"postgresql://gateway:{PASSWORD}@127.0.0.1:{self.port}/postgres"

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="gateway-postgres-"))
        self._options = {"cwd": self._folder, "start_new_session": True}
        if os.geteuid() == 0:  # it refuses to run as root
            nobody = pwd.getpwnam("nobody")
            os.chown(self._folder, nobody.pw_uid, nobody.pw_gid)
            self._options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        (self._folder / "password").write_text(PASSWORD)
        command = [programs() / "initdb", "--no-sync", "--encoding=UTF8", "--locale=C"]
        command += ["--username=gateway", "--auth=password", "--pwfile=password", "data"]
        subprocess.run(command, check=True, capture_output=True, **self._options)
        self.start()
        return self

    def __exit__(self, *details):
        self.stop()
        shutil.rmtree(self._folder)

    def new_store(self):
        return f"{self.url}?schema=store_{next(self._schemas)}"

    def start(self):
        command = [programs() / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(self.port)]
        command += [f"--{name}={value}" for name, value in self._settings.items()]
        with (self._folder / "log").open("ab") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log, **self._options)
        while self._process.poll() is None:
            try:
                return psycopg.connect(self.url).close()
            except psycopg.OperationalError:
                time.sleep(0.05)
        raise RuntimeError(self.log())

    def stop(self):
        """As in a crash: nothing is written on the way out."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    @property
    def pid(self):
        return self._process.pid

    def log(self):
        return (self._folder / "log").read_text()


def connect(store):
    """A connection of the test's own to a store's schema."""
    url, _, schema = store.partition("?schema=")
    return psycopg.connect(url, autocommit=True, options=f"-c search_path={schema or 'gateway'}")
