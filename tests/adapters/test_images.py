import base64
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.tooling.images import Image, illustrated
from tests.adapters.loopback import calls, says
from tests.support import logged_calls, session_for

PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(200_000)).decode()
URL = f"data:image/png;base64,{PNG}"
MCP = {"type": "image", "data": PNG, "mimeType": "image/png"}


@pytest.mark.parametrize(
    "value",
    [
        MCP,
        {"content": [MCP], "isError": False},
        [{"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": PNG}}],
        [{"type": "image_url", "image_url": {"url": URL}}],
        [{"type": "input_image", "image_url": URL}],
        [{"type": "image", "base64": f"{PNG[:76]}\n{PNG[76:]}", "mime_type": "image/png"}],
    ],
    ids=["mcp", "mcp result", "anthropic, mislabelled", "chat", "responses", "langchain, wrapped"],
)
def test_every_spelling_is_the_same_image(value):
    assert illustrated(value) == ("[Image 1]", [Image("image/png", PNG)])


def test_a_record_about_an_image_stays_data():
    assert illustrated([{"type": "image", "url": "https://example.com/a.png", "size": 3}]) is None


@pytest.mark.parametrize("data", ["PHN2Zz4=", PNG[:-1], PNG.rstrip("=")[:12] * 500_000], ids=len)
def test_an_image_that_a_provider_would_refuse_becomes_a_note(data):
    text, images = illustrated([MCP | {"data": data}])
    assert images == [] and "left out" in text


@given(
    st.recursive(
        st.sampled_from([None, 1, "image", "image_url", "text", "/9j/", "https://example.com"]),
        lambda inner: (
            st.lists(inner, max_size=2)
            | st.dictionaries(st.sampled_from(["type", "source", "url", "content", "data"]), inner)
        ),
        max_leaves=8,
    )
)
def test_any_json_is_text_or_images(value):
    pictures = illustrated(value)
    assert pictures is None or pictures.text.count("[Image ") == len(pictures.images)


def test_an_image_passes_whole_in_each_format_and_stays_out_of_the_log(server, format, model):
    def chart() -> list:
        return [{"type": "text", "text": "Sales:"}, MCP]

    server.play(calls(("chart", {}), ("chart", {})), says("Done."))
    session_for(chart).run(server.client(format), "Draw.", model=model, format=format)
    sent = json.dumps(server.requests[1])
    kind = {"anthropic": "image", "openai": "image_url", "openai-responses": "input_image"}[format]
    assert (sent.count(f'"type": "{kind}"'), sent.count(PNG)) == (2, 2)
    assert sent.count("Sales:\\n[Image 1]") == 2
    assert PNG[:100] not in json.dumps(logged_calls())
