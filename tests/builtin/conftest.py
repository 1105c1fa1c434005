import contextlib
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from gateway.policy.library import library
from tests.builtin.in_a_rule import in_a_rule


@pytest.fixture
def work(tmp_path, monkeypatch):
    """The working folder, with one secret file and a file beside the folder."""
    folder = tmp_path.resolve() / "workspace"
    (folder / "src").mkdir(parents=True)
    (folder / "src/app.py").write_text("print('hello')\n")
    (folder / "notes.txt").write_text("hello\n")
    (folder / ".env").write_text("KEY=hello-canary\n")
    (tmp_path / "outside.txt").write_text("outside-canary\n")
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def rules(work):
    """The rule functions of a policy that lies beside the working folder."""
    entries = library(work.parent, work)
    return SimpleNamespace(**{entry.name: in_a_rule()(entry.call) for entry in entries})


class _Site(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.path)
        status, headers, body = self.server.pages.get(self.path, (404, {}, b"no such page"))
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def site(monkeypatch):
    """A loopback web server. `pages` maps a path to its status, headers and body."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with ThreadingHTTPServer(("127.0.0.1", 0), _Site) as server:
        server.pages, server.seen = {"/": (200, {}, b"hello")}, []
        server.host = f"127.0.0.1:{server.server_port}"
        server.url = f"http://{server.host}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
