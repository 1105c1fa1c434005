"""A final answer as an instance of the caller's pydantic model."""

from __future__ import annotations

from pydantic import BaseModel, ValidationError

from gateway.base.errors import GatewayError
from gateway.base.jsonvalue import dotted
from gateway.base.text import shorten, visible
from gateway.runtime.messages import Turn


class OutputError(GatewayError):
    """The final answer is not the structured output asked for. `text` is what the model said."""

    def __init__(self, message: str, text: str = "") -> None:
        super().__init__(visible(message))
        self.text = text


def parse(output: type[BaseModel], turn: Turn) -> BaseModel:
    name = output.__name__
    if turn.state == "cut_short":
        why = f"The {name} was cut short ({turn.stop}). Allow the model more output tokens."
    elif turn.state != "final":
        why = f"The model gave no {name} ({turn.stop}). {shorten(turn.text, 300)}".strip()
    else:
        try:
            return output.model_validate_json(turn.text)
        except ValidationError as error:
            faults = (f"{dotted(f['loc']) or 'the answer'}: {f['msg']}" for f in error.errors()[:5])
            why = f"The model's answer is not a valid {name}: {shorten('; '.join(faults), 600)}."
    raise OutputError(why, turn.text)
