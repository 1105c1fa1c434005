"""The server that the conformance suite describes, built on the official SDK.

With `http` it prints its URL and serves there. Otherwise it serves on stdio.
"""

import socket
import sys
import warnings

import anyio
import uvicorn
from mcp import MCPError, types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server
from mcp.server.subscriptions import (
    InMemorySubscriptionBus,
    ListenHandler,
    PromptsListChanged,
    ToolsListChanged,
)
from mcp.shared.message import ServerMessageMetadata

STRING = {"type": "string"}
IMAGE = {"type": "image", "data": "iVBORw0KGgo=", "mimeType": "image/png"}
ROOTS = {"method": "roots/list", "params": {}}
ANSWER_TYPES = {
    "elicitation/create": (types.ElicitRequest, types.ElicitResult),
    "sampling/createMessage": (types.CreateMessageRequest, types.CreateMessageResult),
    "roots/list": (types.ListRootsRequest, types.ListRootsResult),
}
bus = InMemorySubscriptionBus()


def text(words):
    return {"type": "text", "text": words}


def embedded(uri):
    return {
        "type": "resource",
        "resource": {"uri": uri, "mimeType": "text/plain", "text": "Inside"},
    }


def form(**fields):
    schema = {"type": "object", "properties": fields}
    return {"method": "elicitation/create", "params": {"message": "?", "requestedSchema": schema}}


def sample(words):
    params = {"messages": [{"role": "user", "content": text(words)}], "maxTokens": 100}
    return {"method": "sampling/createMessage", "params": params}


def titled(*values):
    return [{"const": value, "title": value.title()} for value in values]


NAME, OPTIONS = form(name=STRING), STRING | {"enum": ["option1", "option2", "option3"]}
CONTENTS = {
    "test_simple_text": [text("Plain.")],
    "test_image_content": [IMAGE],
    "test_audio_content": [{"type": "audio", "data": "UklGRg==", "mimeType": "audio/wav"}],
    "test_embedded_resource": [embedded("test://embedded-resource")],
    "test_multiple_content_types": [text("Three:"), IMAGE, embedded("test://mixed")],
}
# The questions of each tool, round by round.
ROUNDS = {
    "test_sampling": [{"reply": sample("Hello")}],
    "test_elicitation": [{"user": form(username=STRING, email=STRING)}],
    "test_streaming_elicitation": [{"user_name": NAME}],
    "test_elicitation_sep1034_defaults": [
        {
            "form": form(
                name=STRING | {"default": "John Doe"},
                age={"type": "integer", "default": 30},
                score={"type": "number", "default": 95.5},
                status=STRING | {"enum": ["active", "inactive", "pending"], "default": "active"},
                verified={"type": "boolean", "default": True},
            )
        }
    ],
    "test_elicitation_sep1330_enums": [
        {
            "form": form(
                untitledSingle=OPTIONS,
                titledSingle=STRING | {"oneOf": titled("value1", "value2")},
                legacyEnum=STRING | {"enum": ["opt1", "opt2"], "enumNames": ["One", "Two"]},
                untitledMulti={"type": "array", "items": OPTIONS},
                titledMulti={"type": "array", "items": {"anyOf": titled("value1", "value2")}},
            )
        }
    ],
    "test_input_required_result_elicitation": [{"user_name": NAME}],
    "test_input_required_result_sampling": [{"capital_question": sample("A capital?")}],
    "test_input_required_result_list_roots": [{"client_roots": ROOTS}],
    "test_input_required_result_request_state": [{"confirm": form(ok={"type": "boolean"})}],
    "test_input_required_result_tampered_state": [{"confirm": form(ok={"type": "boolean"})}],
    "test_input_required_result_multi_round": [{"step1": NAME}, {"step2": form(color=STRING)}],
    "test_input_required_result_multiple_inputs": [
        {"user_name": NAME, "greeting": sample("Greet"), "client_roots": ROOTS}
    ],
}
SCHEMAS = {
    "test_sampling": {"properties": {"prompt": STRING}},
    "test_elicitation": {"properties": {"message": STRING}},
    "test_custom_headers": {"properties": {"region": STRING | {"x-mcp-header": "Region"}}},
    "json_schema_2020_12_tool": {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "$defs": {"address": {"$anchor": "addressDef", "type": "object"}},
        "properties": {
            "address": {"$ref": "#/$defs/address"},
            **dict.fromkeys(("contactMethod", "phone", "email"), STRING),
        },
        "allOf": [{"anyOf": [{"required": ["phone"]}, {"required": ["email"]}]}],
        "if": {"properties": {"contactMethod": {"const": "phone"}}, "required": ["contactMethod"]},
        "then": {"required": ["phone"]},
        "else": {"required": ["email"]},
        "additionalProperties": False,
    },
}
OTHERS = (
    "test_error_handling test_tool_with_logging test_logging_tool test_tool_with_progress "
    "test_missing_capability test_input_required_result_capabilities test_trigger_tool_change "
    "test_trigger_prompt_change test_reconnection"
)
TOOLS = list(dict.fromkeys([*CONTENTS, *ROUNDS, *SCHEMAS, *OTHERS.split()]))
PROMPTS = {
    "test_simple_prompt": lambda given: [text("Simple.")],
    "test_prompt_with_arguments": lambda given: [text(f"{given['arg1']} and {given['arg2']}")],
    "test_prompt_with_embedded_resource": lambda given: [embedded(given["resourceUri"])],
    "test_prompt_with_image": lambda given: [IMAGE, text("Look.")],
    "test_input_required_result_prompt": lambda given: [text("With context.")],
}
RESOURCES = {
    "test://static-text": {"mimeType": "text/plain", "text": "Static."},
    "test://static-binary": {"mimeType": "image/png", "blob": IMAGE["data"]},
    "test://watched-resource": {"mimeType": "text/plain", "text": "Watched."},
}


async def converse(ctx, params, rounds):
    """The last answers, or a result that asks for more."""
    if ctx.protocol_version < "2026":
        answers = {}
        for key, question in (pair for questions in rounds for pair in questions.items()):
            request, result = ANSWER_TYPES[question["method"]]
            related = ServerMessageMetadata(related_request_id=ctx.request_id)
            answers[key] = await ctx.session.send_request(
                request(**question), result, None, related
            )
        return answers
    states = [f"round {number}" for number in range(len(rounds))]
    if params.request_state not in (None, *states):
        raise MCPError(-32602, "The state was tampered with.")
    number = states.index(params.request_state or states[0])
    number += rounds[number].keys() <= (params.input_responses or {}).keys()
    if number == len(rounds):
        return params.input_responses
    return types.InputRequiredResult(input_requests=rounds[number], request_state=states[number])


async def call_tool(ctx, params):
    name, offered = params.name, ctx.session.client_capabilities
    rounds = ROUNDS.get(name)
    if name == "test_input_required_result_capabilities":
        rounds = [{"reply": sample("Hello")} if offered.sampling is not None else {"name": NAME}]
    elif name == "test_missing_capability" and offered.sampling is None:
        raise MCPError(-32021, "It needs sampling.", {"requiredCapabilities": {"sampling": {}}})
    elif name == "test_trigger_tool_change":
        await bus.publish(ToolsListChanged())
    elif name == "test_trigger_prompt_change":
        await bus.publish(PromptsListChanged())
    for step in range(3):
        if "logging" in name:
            await ctx.session.send_log_message("info", f"Step {step}", None, ctx.request_id)
        if "progress" in name:
            await ctx.session.report_progress(50 * step, 100)
        if "logging" in name or "progress" in name:
            await anyio.sleep(0.03)
    content = CONTENTS.get(name, [text(f"Done with {params.arguments}")])
    if rounds:
        answers = await converse(ctx, params, rounds)
        if isinstance(answers, types.InputRequiredResult):
            return answers
        content = [text(f"state-ok: {answers}")]
    return types.CallToolResult(content=content, is_error=name == "test_error_handling")


async def get_prompt(ctx, params):
    if params.name == "test_input_required_result_prompt":
        answers = await converse(ctx, params, [{"user_context": form(context=STRING)}])
        if isinstance(answers, types.InputRequiredResult):
            return answers
    blocks = PROMPTS[params.name](params.arguments)
    return types.GetPromptResult(messages=[{"role": "user", "content": one} for one in blocks])


async def read_resource(ctx, params):
    body = RESOURCES.get(params.uri)
    if params.uri.startswith("test://template/"):
        body = {"mimeType": "text/plain", "text": f"Data for {params.uri.split('/')[3]}"}
    if body is None:
        raise MCPError(-32602, "Resource not found", {"uri": params.uri})
    return types.ReadResourceResult(contents=[{"uri": params.uri, **body}])


def always(result):
    async def handler(ctx, params):
        return result

    return handler


def described(name, **more):
    return {"name": name, "description": f"The fixture {name}.", **more}


def server():
    tools = [described(n, inputSchema={"type": "object", **SCHEMAS.get(n, {})}) for n in TOOLS]
    resources = [described(uri, uri=uri) for uri in RESOURCES]
    templates = [described("template", uriTemplate="test://template/{id}/data")]
    return Server(
        "fixture",
        version="1",
        on_list_tools=always(types.ListToolsResult(tools=tools)),
        on_call_tool=call_tool,
        on_list_resources=always(types.ListResourcesResult(resources=resources)),
        on_list_resource_templates=always(
            types.ListResourceTemplatesResult(resource_templates=templates)
        ),
        on_read_resource=read_resource,
        on_subscribe_resource=always(types.EmptyResult()),
        on_unsubscribe_resource=always(types.EmptyResult()),
        on_subscriptions_listen=ListenHandler(bus),
        on_list_prompts=always(types.ListPromptsResult(prompts=[*map(described, PROMPTS)])),
        on_get_prompt=get_prompt,
        on_completion=always(types.CompleteResult(completion={"values": ["paris"]})),
        on_set_logging_level=always(types.EmptyResult()),
    )


async def on_stdio():
    async with stdio_server() as streams:
        fixture = server()
        await fixture.run(*streams, fixture.create_initialization_options())


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # the suite still tests what the SDK has deprecated
    if sys.argv[1:] == ["http"]:
        listener = socket.create_server(("127.0.0.1", 0))
        print(f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", flush=True)
        config = uvicorn.Config(
            server().streamable_http_app(), log_level="critical", timeout_graceful_shutdown=0
        )
        uvicorn.Server(config).run([listener])
    else:
        anyio.run(on_stdio)
