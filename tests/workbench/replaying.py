"""The commands in this process, which spares each test an interpreter's start."""

from typer.testing import CliRunner

from gateway.cli.app import app


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
