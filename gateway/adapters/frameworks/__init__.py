"""Agent frameworks. Each module translates one; `guard` and `tools` hold what they share."""

from __future__ import annotations

import importlib
from typing import Any

from gateway.base.errors import GatewayError


def load(module: str, extra: str) -> Any:
    """An adapter, which imports its framework."""
    try:
        return importlib.import_module(f"{__name__}.{module}")
    except ModuleNotFoundError as error:
        raise GatewayError(
            f"This needs the package `{error.name}`: pip install 'tool-gateway[{extra}]'"
        ) from error
