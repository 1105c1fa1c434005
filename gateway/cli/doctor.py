"""`gateway doctor`."""

from __future__ import annotations

from gateway.base.errors import SandboxError
from gateway.cli.common import FINDING, JsonOption, fail, print_json, print_table


def doctor(as_json: JsonOption = False) -> None:
    """Launch a worker, and show what the sandbox enforces on this machine and what it does not."""
    from gateway.sandbox.self_test import check_machine

    try:
        result = check_machine()
    except SandboxError as error:
        if as_json:
            print_json({"confines": False, "isolation": None, "enforced": {}, "error": str(error)})
        fail(str(error), FINDING)
    if as_json:
        found = {"isolation": result.isolation, "enforced": result.enforced, "error": None}
        print_json({"confines": result.confines, **found})
    else:
        print(f"Isolation: {result.isolation}\n")
        rows = (("yes" if holds else "NO", name) for name, holds in result.enforced.items())
        print_table(("ENFORCED", "WHAT"), rows)
    if not result.confines:
        fail(
            "A worker reached a file outside its grants. Do not rely on the sandbox here.", FINDING
        )
