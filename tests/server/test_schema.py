import pytest
import schemathesis
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from tests.server.office import POLICY, answer, ask_to_pay

CHECKS = [
    not_a_server_error,
    status_code_conformance,
    content_type_conformance,
    response_schema_conformance,
]


@pytest.mark.slow
def test_schemathesis_finds_no_5xx_and_no_answer_outside_the_document(start):
    node = start(rate=1e6)
    may = ["sessions", "context", "trust", "turns"]
    secrets = {role: node.token(role) for role in ("approver", "auditor")}
    secrets["agent"] = node.token(principal="clerk", may=may)
    agent = node.client(secrets["agent"])
    answer(node.client(secrets["approver"]), ask_to_pay(agent, 1), grant=600)
    known = {"id": ask_to_pay(agent, 2), "session": "own"}
    schema = schemathesis.openapi.from_dict(agent.get("/openapi.json").json())
    succeeded, operations = set(), [result.ok() for result in schema.get_all_operations()]

    def fuzz(operation):
        role = operation.definition.raw.get("tags", ["agent"])[0]
        cases = st.one_of(*(operation.as_strategy(mode) for mode in schemathesis.GenerationMode))

        @settings(max_examples=15, phases=[Phase.generate])
        @given(cases, st.booleans(), st.sampled_from(sorted(POLICY["tools"])))
        def run(case, made_up, tool):
            if not made_up:  # so that it gets past "not found"
                case.path_parameters = {name: known[name] for name in case.path_parameters or ()}
                if isinstance(case.body, dict) and "tool" in case.body:
                    case.body = case.body | {"tool": tool, "session": None}
            if isinstance(case.query, dict) and "wait" in case.query and not made_up:
                case.query["wait"] = 0.001
            headers = {"Authorization": f"Bearer {secrets[role]}"}
            response = case.call(base_url=node.url, headers=headers, timeout=60)
            case.validate_response(response, checks=CHECKS)
            if response.status_code < 300:
                succeeded.add(operation.label)

        run()

    for operation in operations:
        fuzz(operation)
    assert {one.label for one in operations} - succeeded == {"DELETE /v1/grants/{id}"}
