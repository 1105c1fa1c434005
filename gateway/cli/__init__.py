"""The `gateway` command."""

import sys


def main() -> None:
    # Claude Code waits for this command at every tool call, so it goes round the heavy imports.
    if sys.argv[1:3] == ["hook", "claude-code"]:
        from gateway.adapters.hook import client

        if options := client.plain_options(sys.argv[3:]):
            client.leave(client.relay(*options))

    from gateway.cli.app import run_app

    run_app()
