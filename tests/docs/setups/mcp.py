import http.server
import json
import os
import shutil
import sys
import threading

from tests.docs.hooks import before
from tests.mcp.harness import Toy
from tests.support import ROOT


class Tickets(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        assert self.headers["authorization"] == "Bearer a-test-token"
        result = {"capabilities": {"tools": {}}, "supportedVersions": ["2026-07-28"]}
        if request["method"] == "tools/list":
            result = {"tools": [{"name": "close", "inputSchema": {"type": "object"}}]}
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(
            json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}).encode()
        )

    def log_message(self, *_):
        pass


@before("name: desk")
def two_servers(reader):
    """The git server's real definitions, without its slow install, and a remote server."""
    (reader.folder / "repo").mkdir()
    shutil.copy(ROOT / "policies/definitions/mcp-git.json", "repo")
    listing = f"{sys.executable} {ROOT}/tests/workbench/listing_server.py repo/mcp-git.json"
    reader.swap("uvx mcp-server-git --repository ./repo", listing)
    server = reader.stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Tickets))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    reader.stack.callback(server.shutdown)
    reader.swap("https://tickets.example.com", f"http://127.0.0.1:{server.server_port}")
    os.environ["TICKETS_TOKEN"] = "a-test-token"


@before("resources/read")
def a_server_with_resources(reader):
    reader.base["sources"] = [{"mcp": Toy(reader.root / "toy").source()}]
