"""The routes, put together."""

from __future__ import annotations

from starlette.routing import Route, Router

from gateway.server import web
from gateway.server.api import agents, openapi, operators, people
from gateway.server.api.operation import Served
from gateway.server.door import Door
from gateway.server.mcp import McpRoute
from gateway.server.service import Service


def create_app(service: Service) -> Door:
    operations = [*agents.OPERATIONS, *people.OPERATIONS, *operators.OPERATIONS]
    operations.append(openapi.operation_for(operations))
    routes = [Route(one.path, Served(service, one), methods=[one.method]) for one in operations]
    routes.append(Route("/mcp", McpRoute(service), methods=["POST", "GET", "DELETE"]))
    routes += [*operators.health_routes(service), *web.routes(service)]
    for route in routes[: len(operations) + 1]:
        route.methods.discard("HEAD")  # type: ignore[union-attr]  # a GET may run an approved call
    return Door(service, Router(routes, redirect_slashes=False))
