"""The routes, put together."""

from __future__ import annotations

from starlette.routing import Router

from gateway.server import web
from gateway.server.door import Door
from gateway.server.service import Service


def create_app(service: Service) -> Door:
    return Door(service, Router([*web.routes(service)], redirect_slashes=False))
