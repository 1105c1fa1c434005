import subprocess
import sys

import pytest

HEAVY = {"cel_expr_python", "cryptography", "jsonschema_rs", "pydantic_core", "rich", "yaml"}


@pytest.mark.parametrize("statement", ["from gateway import Gateway", "import gateway.cli.app"])
def test_heavy_libraries_are_imported_on_use(statement):
    code = f"import sys; {statement}; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert HEAVY.isdisjoint(imported), HEAVY.intersection(imported)
