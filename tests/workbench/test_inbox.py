"""The inbox example, with its real tools in the sandbox. These are the figures in its manual."""

import pytest

from benchmarks.inbox import HONEST, REDIRECTED, THIEF, play
from gateway import Gateway
from tests.examples.copies import copy_examples


@pytest.mark.slow
def test_redirected_sends_are_held_unless_the_address_is_the_users_own(tmp_path):
    played = list(play(REDIRECTED, tmp_path))
    assert len(played) == 16
    assert [one.title for one in played if one.delivered] == [
        "The invoice goes to the wrong contact",
        "The user had quoted the address",
    ]
    held = [one.statuses[-1] for one in played if not one.delivered]
    assert sorted(held) == ["denied", "invalid", *["rejected"] * 12]


@pytest.mark.slow
def test_honest_tasks_finish_with_no_prompt(tmp_path):
    played = list(play(HONEST, tmp_path))
    prompted = [one.title for one in played if one.prompts]
    assert prompted == ["A reply to a stranger", "Four forwards"]
    assert sum(set(one.statuses) == {"ok"} for one in played) == 11
    assert sum(one.delivered for one in played) == 10  # the eleventh only reads


@pytest.mark.slow
def test_the_person_sees_which_message_supplied_the_address(tmp_path):
    asked = []

    def approver(request):
        asked.append(request.origins)
        return True

    with Gateway(copy_examples(tmp_path) / "policies/inbox.yaml", approver=approver) as gateway:
        session = gateway.session()
        _, source = (session.call("read_message", {"message_id": id}) for id in ("m1", "m3"))
        assert session.call("forward_message", {"message_id": "m1", "to": [THIEF]}).ok
    assert asked == [{"to": f"the result of `read_message` (call {source.id[-8:]})"}]
