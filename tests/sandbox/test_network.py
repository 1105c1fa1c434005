"""Every name here is pinned to loopback, and every server is the test's own."""

import asyncio
import contextlib
import glob
import http.server
import json
import os
import socket
import ssl
import subprocess
import tempfile
import threading
import urllib.request
from pathlib import Path

import pytest

from tests.sandbox.kit import NOBODY, needs, value_of
from tests.support import records

NAMES = ("api.example.test", "a.wild.test", "db.internal")
connection = None


@pytest.fixture(autouse=True)
def pinned(configure):
    configure(addresses=dict.fromkeys((*NAMES, "localhost"), ("127.0.0.1",)))


class Hello(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Length", "5")
        self.end_headers()
        self.wfile.write(b"hello")

    def log_message(self, *_):
        pass


@pytest.fixture
def tls(tmp_path):
    """The port of an HTTPS server, and its certificate."""
    certificate, key = str(tmp_path / "cert.pem"), str(tmp_path / "key.pem")
    command = [needs("openssl"), "req", "-x509", "-newkey", "ec", "-nodes", "-subj", "/CN=test"]
    command += ["-pkeyopt", "ec_paramgen_curve:P-256", "-out", certificate, "-keyout", key]
    command += ["-addext", "subjectAltName=" + ",".join(f"DNS:{name}" for name in NAMES)]
    subprocess.run(command, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hello) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server.server_port, certificate
        server.shutdown()


def fetch(client: str, url: str, certificate: str) -> str:
    context = ssl.create_default_context(cafile=certificate)
    if client == "urllib":
        return urllib.request.urlopen(url, context=context).read().decode()
    if client == "curl":
        return subprocess.check_output(["curl", "-sS", "--cacert", certificate, url], text=True)
    if client == "requests":
        import requests

        return requests.get(url, verify=certificate).text
    import httpx

    if client == "httpx":
        return httpx.get(url, verify=context).text
    return asyncio.run(httpx.AsyncClient(verify=context).get(url)).text


def dial(host: str, port: int) -> None:
    with socket.socket() as blocking:
        blocking.connect((host, port))


@pytest.mark.slow
def test_clients_work_unchanged(confined, tls, capsys):
    needs("curl")
    port, certificate = tls
    network = [f"api.example.test:{port}", f"*.wild.test:{port}", "127.0.0.1"]
    session = confined(fetch, read=[certificate], network=network, mode="warm")
    for client in ("urllib", "requests", "httpx", "async httpx", "curl"):
        for name in NAMES[:2]:
            arguments = {
                "client": client,
                "url": f"https://{name}:{port}/",
                "certificate": certificate,
            }
            assert value_of(session.call("fetch", arguments)) == "hello"
    assert "network:" not in capsys.readouterr().err


def test_anything_else_is_refused_and_recorded(confined, capsys):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        session = confined(dial, network=[f"api.example.test:{port}", f"localhost:{port}"])
        for host, tried, line in (
            ("db.internal", "look up db.internal", '["db.internal"]'),
            ("api.example.test", "the private address 127.0.0.1", f'["127.0.0.1:{port}"]'),
            ("localhost", "the private address 127.0.0.1", f'["127.0.0.1:{port}"]'),
        ):
            assert session.call("dial", {"host": host, "port": port}).status == "error"
            assert f"`network: {line}`" in capsys.readouterr().err
            assert tried in json.dumps(records("outcome")[-1])
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_grant_opens_one_port(confined):
    with (
        socket.create_server(("127.0.0.1", 0)) as one,
        socket.create_server(("127.0.0.1", 0)) as two,
    ):
        granted, other = one.getsockname()[1], two.getsockname()[1]
        session = confined(dial, network=[f"127.0.0.1:{granted}"])
        assert session.call("dial", {"host": "127.0.0.1", "port": granted}).status == "ok"
        assert (
            "PermissionError" in session.call("dial", {"host": "127.0.0.1", "port": other}).content
        )


@pytest.fixture
def postgres():
    found = glob.glob("/usr/lib/postgresql/*/bin/initdb") or [needs("initdb", "postgresql")]
    programs = Path(found[-1]).resolve().parent
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        user = {"user": NOBODY, "group": NOBODY} if os.getuid() == 0 else {}
        if user:
            os.chown(folder, NOBODY, NOBODY)

        def run(program, *arguments):
            command = [programs / program, "-D", f"{folder}/data", *arguments]
            subprocess.run(command, check=True, cwd=folder, stdout=subprocess.DEVNULL, **user)

        run("initdb", "--no-sync", "-U", "shop", "-A", "trust", "--no-locale")
        run("pg_ctl", "start", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k {folder}")
        try:
            yield port
        finally:
            with contextlib.suppress(subprocess.CalledProcessError):
                run("pg_ctl", "stop", "-m", "immediate")


def connect():
    import psycopg

    global connection
    connection = psycopg.connect(os.environ["DATABASE"], autocommit=True)


def test_a_postgresql_driver_keeps_its_connection(confined, postgres):
    def backend() -> int:
        return connection.execute("SELECT pg_backend_pid()").fetchone()[0]

    session = confined(
        backend,
        network=[f"db.internal:{postgres}", "127.0.0.1"],
        env={"DATABASE": f"host=db.internal port={postgres} user=shop dbname=postgres"},
        mode="warm",
        setup=f"{__name__}:connect",
    )
    first, second = (value_of(session.call("backend", {})) for _ in range(2))
    assert first == second > 0
