"""The versions of the SDKs whose insides the adapters rely on.

With another version, calls could pass unguarded or unmetered. pip applies a range only while it
installs the extra, so the range is checked again on use.
"""

from __future__ import annotations

import functools
import re
from importlib import metadata

from gateway.base.errors import GatewayError

# The oldest version that works, and the first that may not, as in pyproject.toml.
SUPPORTED = {
    "anthropic": ("2.25", "3"),
    "claude-agent-sdk": ("0.2.205", "0.3"),
    "langchain": ("1.7", "2"),
    "langgraph": ("1.3", "1.4"),
    "openai": ("3.77", "4"),
    "openai-agents": ("0.30", "0.31"),
    "pydantic-ai-slim": ("2.85", "3"),
}


@functools.cache
def require(package: str) -> None:
    oldest, limit = SUPPORTED[package]
    try:
        installed = metadata.version(package)
    except metadata.PackageNotFoundError:
        return  # importing it says what to install
    if not _release(oldest) <= _release(installed) < _release(limit):
        raise GatewayError(
            f"The gateway can't guard {package} {installed}. Upgrade tool-gateway, or run: "
            f"pip install '{package}>={oldest},<{limit}'"
        )


def incompatible(package: str, what: object) -> GatewayError:
    """A version within the range has changed something that the gateway relies on."""
    return GatewayError(
        f"The installed {package} does not work as the gateway expects ({what}). Upgrade "
        f"tool-gateway, or run: pip install '{package}=={SUPPORTED[package][0]}.*'"
    )


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
