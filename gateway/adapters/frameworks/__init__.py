"""Agent frameworks. Each module translates one; `guard` and `tools` hold what they share."""

from __future__ import annotations

import importlib
from typing import Any

from gateway.base.errors import GatewayError, needs_extra

_PACKAGES = {"langchain": ("langchain", "langgraph"), "pydantic-ai": ("pydantic-ai-slim",)}


def load(module: str, extra: str) -> Any:
    """Import an adapter, after checking its framework's version."""
    from gateway.adapters import versions

    packages = _PACKAGES.get(extra, (extra,))
    for package in packages:
        versions.require(package)
    try:
        return importlib.import_module(f"{__name__}.{module}")
    except ModuleNotFoundError as error:
        raise GatewayError(f"`{error.name}` is missing. This {needs_extra(extra)}.") from error
    except (ImportError, AttributeError) as error:
        raise versions.incompatible(packages[0], error) from error
