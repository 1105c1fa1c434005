"""One request through an SDK, in whichever format."""

from decimal import Decimal

from tests.adapters.loopback import MODELS

HELLO = [{"role": "user", "content": "Hello"}]
# Of the loopback server's usual 100 tokens in and 20 out, at list prices.
USUAL_COST = {
    "anthropic": Decimal("0.0002"),
    "openai": Decimal("0.00045"),
    "openai-responses": Decimal("0.00045"),
}


def resource(client, format):
    if format == "anthropic":
        return client.messages
    return client.chat.completions if format == "openai" else client.responses


def body(format, messages=HELLO, **options):
    if format == "openai-responses":
        return {"model": MODELS[format], "input": messages, "max_output_tokens": 100, **options}
    return {"model": MODELS[format], "messages": messages, "max_tokens": 100, **options}


def ask(client, format, messages=HELLO, **options):
    return resource(client, format).create(**body(format, messages, **options))


def final_of(stream):
    names = ("get_final_message", "get_final_completion", "get_final_response")
    return next(getattr(stream, name) for name in names if hasattr(stream, name))()
