"""`gateway schema`: the policy format, for editors."""

from __future__ import annotations

from gateway.base.text import json_text


def schema_command() -> None:
    """Print the JSON Schema of the policy format."""
    from gateway.policy.model import PolicyFile

    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    print(json_text(dialect | PolicyFile.model_json_schema(), 2))
