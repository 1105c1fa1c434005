"""The `gateway` command."""


def main() -> None:
    from gateway.cli.app import run_app

    run_app()
