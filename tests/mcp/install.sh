#!/bin/sh
# Installs what the MCP tests run: node, uvx, the conformance suite and the reference servers.
# Safe to run again. The servers go into the caches of npm and uv, where the tests find them.
set -eu
cd "$(dirname "$0")"

if ! command -v npm >/dev/null || ! command -v git >/dev/null; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends git nodejs npm
fi

# This file lists every version, so a change to it installs afresh.
stamp=$(cksum <install.sh)
[ "$(cat .programs/installed 2>/dev/null)" = "$stamp" ] && exit 0
mkdir -p .programs
echo '*' >.programs/.gitignore

# The suite needs Node 22, which Debian may not have.
npm install --prefix .programs --silent --no-audit --no-fund --save-exact \
    node@22.20.0 \
    @modelcontextprotocol/conformance@0.2.0-alpha.12 \
    @modelcontextprotocol/server-filesystem@2026.8.31 \
    @modelcontextprotocol/server-everything@2026.8.31

python=../../.venv/bin/python
[ -x "$python" ] || python=python3
"$python" -m venv .programs/python
.programs/python/bin/python -m pip install --quiet uv==0.14.0
for server in mcp-server-git mcp-server-time; do
    .programs/python/bin/uv tool run --python "$python" "$server@2026.10.19" --help >/dev/null
done

echo "$stamp" >.programs/installed
