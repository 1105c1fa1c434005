"""The OpenAPI document, made from the operations."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from gateway.server import sessions
from gateway.server.api import schemas
from gateway.server.api.operation import ApiRequest, Operation
from gateway.server.middleware import HEALTH_PATHS
from gateway.store.tokens import ROLES

_REFERENCE = "#/components/schemas/{model}"
_ERRORS = {
    400: "The request is malformed.",
    401: "The token is missing, unknown, revoked or expired.",
    403: "The token may not do this.",
    408: "The body came too slowly.",
    413: "The body is too large.",
    421: "The gateway does not answer to that Host.",
    429: "A rate or a queue is at its limit. Nothing ran: see `Retry-After`.",
    503: "The store can't be used, or the node is stopping. Nothing ran: see `Retry-After`.",
}
_HEALTH = {
    "get_liveness": "Say whether the process answers.",
    "get_readiness": "Say whether it can write to its store.",
}


def operation_for(operations: Sequence[Operation]) -> Operation:
    whole = functools.cache(lambda: _document(operations))

    def get_openapi(api: ApiRequest) -> Any:
        """Get this document."""
        return whole() | {"servers": [{"url": api.slot.service.url}]}

    return Operation(get_openapi, "GET", "/openapi.json", ROLES, "application/json")


def _document(operations: Sequence[Operation]) -> dict[str, Any]:
    paths: dict[str, Any] = {}
    models: list[type[BaseModel]] = [schemas.Problem]
    for operation in operations:
        paths.setdefault(operation.path, {})[operation.method.lower()] = _described(operation)
        models += (one for one in (operation.body, operation.reply) if isinstance(one, type))
    for path, (name, summary) in zip(HEALTH_PATHS, _HEALTH.items(), strict=True):
        responses = {"200": {"description": "Yes."}, "503": {"description": "No."}}
        about = {"operationId": name, "summary": summary, "security": []}
        paths[path] = {"get": about | {"responses": responses}}
    _, components = models_json_schema([(m, "validation") for m in models], ref_template=_REFERENCE)
    return {
        "openapi": "3.1.0",
        "info": {"title": "tool-gateway", "version": version("tool-gateway")},
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "schemas": components["$defs"],
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _described(operation: Operation) -> dict[str, Any]:
    summary, _, more = (inspect.getdoc(operation.handle) or "").partition("\n\n")
    success = {200 if operation.reply else 204: "Done."}
    responses = {
        str(status): {"description": meaning}
        | _content(operation.reply if status < 300 else schemas.Problem)
        for status, meaning in sorted((success | _ERRORS | dict(operation.statuses)).items())
    }
    described = {
        "operationId": operation.handle.__name__,
        "summary": summary,
        "description": f"For tokens of: {', '.join(operation.roles)}. {more}".strip(),
        "tags": list(operation.roles),
        "parameters": [*_in_path(operation.path), *_in_query(operation.query), *operation.headers],
        "responses": responses,
    }
    if operation.body:
        described["requestBody"] = {"required": True} | _content(operation.body)
    return described


def _content(model: type[BaseModel] | str | None) -> dict[str, Any]:
    if model is None:
        return {}
    if isinstance(model, str):
        return {"content": {model: {}}}
    schema = {"$ref": _REFERENCE.format(model=model.__name__)}
    return {"content": {"application/json": {"schema": schema}}}


def _in_path(path: str) -> list[dict[str, Any]]:
    own = f"A session's id, or `{sessions.OWN}` for the token's own."
    return [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        | ({"description": own, "example": sessions.OWN} if name == "session" else {})
        for name in re.findall(r"{(\w+)}", path)
    ]


def _in_query(model: type[BaseModel] | None) -> list[dict[str, Any]]:
    parameters = []
    for name, schema in model.model_json_schema()["properties"].items() if model else ():
        if schema.get("default") is None:  # in a query, a value is left out, and never null
            schema = schema.pop("anyOf")[0] | {k: v for k, v in schema.items() if k != "default"}
        parameters.append({"name": name, "in": "query", "schema": schema})
    return parameters
