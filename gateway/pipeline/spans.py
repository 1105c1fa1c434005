"""OpenTelemetry `execute_tool` spans. They say what was decided, and hold no argument or result."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from gateway.base import diagnostics
from gateway.base.errors import GatewayError, needs_extra
from gateway.pipeline.messages import Result
from gateway.policy.decide import Identity

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer


def tracer() -> Tracer | None:
    """The host's tracer, if GATEWAY_SPANS asks for it. Where spans go is the host's to set up."""
    if os.environ.get("GATEWAY_SPANS", "").strip().lower() in ("", "0", "false", "no", "off"):
        return None
    try:
        from opentelemetry import trace
    except ImportError:
        raise GatewayError(f"GATEWAY_SPANS {needs_extra('otel')}.") from None
    return trace.get_tracer("tool-gateway")


def traced(
    tracer: Tracer, identity: Identity, call_id: str | None, live: Callable[[], Result]
) -> Result:
    from opentelemetry.trace import StatusCode

    known = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.type": "function",
        "gen_ai.tool.call.id": call_id and diagnostics.masker().text(call_id),
        "gen_ai.conversation.id": identity.session,
        "gateway.principal": identity.principal,
    }
    # An exception's text may hold a secret, so only its type is noted.
    with tracer.start_as_current_span(
        "execute_tool",
        attributes={name: value for name, value in known.items() if value},
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        try:
            result = live()
        except BaseException as error:
            span.set_attribute("error.type", type(error).__name__)
            span.set_status(StatusCode.ERROR)
            raise
        tool, failed = (
            diagnostics.masker().text(result.tool),
            result.status not in ("ok", "pending"),
        )
        learnt = {
            "gen_ai.tool.name": tool,
            "gateway.call.id": result.id,
            "gateway.status": result.status,
            "gateway.rule": result.rule,
            "gateway.approver": result.approver,
            "error.type": result.status if failed else None,
        }
        span.update_name(f"execute_tool {tool}")
        span.set_attributes({name: value for name, value in learnt.items() if value})
        if failed:
            span.set_status(StatusCode.ERROR)
        return result
