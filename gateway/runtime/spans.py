"""OpenTelemetry `execute_tool` spans. They say what was decided, and hold no argument or result."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from gateway.base import diagnostics
from gateway.base.errors import GatewayError, needs_extra
from gateway.runtime.messages import Receipt

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer

    from gateway.runtime.submission import Submission


def tracer() -> Tracer | None:
    """The host's tracer, if GATEWAY_SPANS asks for it. Where spans go is the host's to set up."""
    if os.environ.get("GATEWAY_SPANS", "").strip().lower() in ("", "0", "false", "no", "off"):
        return None
    try:
        from opentelemetry import trace
    except ImportError:
        raise GatewayError(f"GATEWAY_SPANS {needs_extra('otel')}.") from None
    return trace.get_tracer("tool-gateway")


async def traced(
    tracer: Tracer, submission: Submission, run: Callable[[], Awaitable[Receipt]]
) -> Receipt:
    from opentelemetry.trace import StatusCode

    identity, key, masker = submission.sender, submission.replay_key, diagnostics.masker()
    known = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.type": "function",
        "gen_ai.tool.call.id": key and masker.text(key.call_id),
        "gen_ai.conversation.id": identity.session,
        "gateway.principal": identity.principal,
        "gateway.user": identity.user,
        "gateway.tenant": identity.tenant,
    }
    # An exception's text may hold a secret, so only its type is noted.
    with tracer.start_as_current_span(
        "execute_tool",
        attributes={name: value for name, value in known.items() if value},
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        try:
            receipt = await run()
        except BaseException as error:
            span.set_attribute("error.type", type(error).__name__)
            span.set_status(StatusCode.ERROR)
            raise
        result = receipt.result
        tool, failed = masker.text(result.tool), result.status not in ("ok", "pending")
        outcome = {
            "gen_ai.tool.name": tool,
            "gateway.call.id": result.id,
            "gateway.status": result.status,
            "gateway.rule": result.rule,
            "gateway.approver": result.approver,
            "error.type": result.status if failed else None,
        }
        span.update_name(f"execute_tool {tool}")
        span.set_attributes({name: value for name, value in outcome.items() if value})
        if failed:
            span.set_status(StatusCode.ERROR)
        return receipt
