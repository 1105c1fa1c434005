"""A stdio MCP server that offers the definitions in the JSON file that it is given."""

import json
import sys
from pathlib import Path

TOOLS = json.loads(Path(sys.argv[1]).read_bytes())

for line in sys.stdin:
    request = json.loads(line)
    if "id" not in request:
        continue
    if request["method"] == "server/discover":
        body = {"result": {"capabilities": {"tools": {}}, "supportedVersions": ["2026-07-28"]}}
    elif request["method"] == "tools/list":
        body = {"result": {"tools": TOOLS}}
    else:
        Path(sys.argv[1]).with_name("ran").touch()
        body = {"error": {"code": -32601, "message": "Only lists are served."}}
    print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **body}), flush=True)
