"""A faulty schema is explained: where the mistake is, and the fix."""

import subprocess
import sys

import pytest

from gateway import Gateway, PolicyError
from tests.support import echo, session_for

DRAFT_4 = "http://json-schema.org/draft-04/schema#"


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"properties": {"x": {"type": ["null", "strng"]}}}, ["x/type/1", "mean `string`"]),
        ({"properties": {"x": {"required": True}}}, ["true is not", "beside `properties`"]),
        ({"properties": {"x": "string"}}, ['"string" is not of type', "(at properties/x)"]),
        ({"properties": {"x": {"minLength": -1}}}, ["less than the minimum", "x/minLength"]),
        ({"$schema": DRAFT_4, "maximum": 1, "exclusiveMaximum": 1}, ["not of type 'boolean'"]),
        ({"$schema": ["x"], "type": "nothing"}, ["is faulty"]),
        ({"$ref": "#/$defs/absent"}, ["may point only inside"]),
        ({"title": "x" * 100_000, "maximum": "5"}, ["is not of type", "(at maximum)"]),
    ],
)
def test_a_tools_schema(schema, words):
    with pytest.raises(PolicyError) as raised:
        session_for(echo(schema))
    assert all(part in str(raised.value) for part in words), raised.value


def test_an_added_schema_names_the_line_of_the_mistake(tmp_path):
    lines = ["version: 1", "name: t", "tools:", " echo:", "  effect: read", "  sandbox: none"]
    lines += ["  schema:", "   properties:", "    x:", "     type: intger"]
    (path := tmp_path / "policy.yaml").write_text("\n".join(lines))
    with pytest.raises(PolicyError, match=r"(?s)policy.yaml:10.*added schema.*mean `integer`"):
        Gateway(path, tools=[echo({"properties": {"x": {}}})])


@pytest.mark.slow
def test_valid_schemas_do_not_import_jsonschema():
    code = (
        "import sys; from gateway import Gateway, Tool\n"
        "tool = Tool({'name': 'a', 'input_schema': {'properties': {'x': {}}}}, dict)\n"
        "entry = {'effect': 'read', 'sandbox': 'none', 'schema': {'required': ['x']}}\n"
        "with Gateway({'version': 1, 'name': 't', 'tools': {'a': entry}}, tools=[tool]) as gw:\n"
        "    print(gw.session().call('a', {}).status, 'jsonschema' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "invalid False\n"
