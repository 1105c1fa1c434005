"""What an approval or a grant covers, and whose approval counts."""

import pytest

from gateway.core import approval
from gateway.core.quorum import Quorum
from gateway.core.refusals import Code
from gateway.core.states import CallState, RequestState
from gateway.core.types import Earlier
from tests.core.values import ANN, ARGS, ASKS, person, request, row, tool

TOOL = tool()


def question(maker=ANN, tool=TOOL, args=ARGS, asks=ASKS):
    return approval.question_for(maker, tool, args, asks)


@pytest.mark.parametrize(
    ("stored", "asked", "covers"),
    [
        (request(), question(), True),
        (request(asks={**ASKS, "late": ""}), question(), True),
        (request(RequestState.OPEN), question(), False),
        (request(RequestState.REJECTED), question(), False),
        (request(by_grant=True), question(), False),
        (request(approvals=[]), question(), False),
        (request(), question(asks={**ASKS, "late": ""}), False),
        (request(), question(tool=tool(confinement="wider")), False),
        (request(), question(args={"amount": 2}), False),
        (request(), question(args={"amount": True}), False),
        (request(), question(args={**ARGS, "to": "eve"}), False),
        (request(edit={"amount": 2}), question(args={"amount": 2, "default": 0}), True),
        (request(edit={"amount": 2}), question(), False),
    ],
)
def test_an_approval_covers_only_what_the_person_saw_or_typed(stored, asked, covers):
    assert approval.approval_covers(stored, asked, TOOL) is covers


@pytest.mark.parametrize(("customer", "covers"), [("C7", True), ("C8", False)])
def test_an_edit_keeps_the_bound_arguments(customer, covers):
    stored = request(args={"amount": 1, "customer": "C7"}, edit={"amount": 2})
    asked = question(args={"amount": 2, "customer": customer})
    assert approval.approval_covers(stored, asked, tool(bound=["customer"])) is covers


def test_an_edit_counts_once_it_is_approved_and_changes_the_version():
    waiting, approved = request(RequestState.OPEN, edit=ARGS), request(edit=ARGS)
    assert (waiting.edit, approved.edit, request()._replace(answer=None).edit) == (None, ARGS, None)
    versions = [
        Earlier(row(ANN, CallState.PENDING), stored).version
        for stored in (waiting, request(), approved)
    ]
    assert versions[0] == versions[1] != versions[2]


@pytest.mark.parametrize(
    ("asked", "for_session", "for_a_time"),
    [
        (question(), True, True),
        (question(args={**ARGS, "note": "any"}), True, True),
        (question(person("child", "ann", root=ANN.root)), True, True),
        (question(person("other", "ann")), False, True),
        (question(person("other", "bob")), False, False),
        (question(person("other", "ann", tenant="acme")), False, False),
        (question(person(ANN.session, "ann", principal="clerk")), False, False),
        (question(tool=tool(name="other")), False, False),
        (question(tool=tool(confinement="wider")), False, False),
        (question(asks={**ASKS, "late": ""}), False, False),
        (question(args={"amount": 2}), False, False),
        (question(args={**ARGS, "to": "eve"}), False, False),
    ],
)
def test_a_grant_covers_only_its_owners_like_calls(asked, for_session, for_a_time):
    for expires, covers in ((None, for_session), (9, for_a_time)):
        first = question(args={**ARGS, "note": "first"})
        grant = approval.new_grant(first, ["note"], expires, "bob", True)
        assert approval.grant_covers(grant, asked, Quorum()) is covers


@pytest.mark.parametrize(
    "reason", [approval.ALREADY_SUCCEEDED, approval.AFTER_UNKNOWN, approval.POSSIBLE_REPEAT]
)
def test_no_grant_covers_a_repeat(reason):
    asked = question(asks={reason: ""})
    grant = approval.new_grant(asked, [], None, "bob", True)
    assert not approval.grant_covers(grant, asked, Quorum())


def test_a_grant_counts_as_one_persons_approval():
    grant = approval.new_grant(question(), [], None, "bob", True)
    quorums = [Quorum(("bob",)), Quorum(("eve",)), Quorum(required=2)]
    assert [approval.grant_covers(grant, question(), q) for q in quorums] == [True, False, False]


@pytest.mark.parametrize(
    ("state", "now", "code"),
    [
        (RequestState.OPEN, 8, None),
        (RequestState.OPEN, 9, Code.NO_ANSWER),
        (RequestState.APPROVED, 8, None),
        (RequestState.APPROVED, 9, Code.APPROVAL_LAPSED),
        (RequestState.REJECTED, 8, Code.REJECTED),
        (RequestState.REJECTED, 9, Code.REJECTED),
    ],
)
def test_how_an_unused_request_ends(state, now, code):
    refusal = approval.refusal_of(request(state, expires=9), now)
    assert (refusal and refusal[:2]) == (code and (code, "large"))


@pytest.mark.parametrize(
    ("quorum", "approvals", "is_met"),
    [
        (Quorum(), [], False),
        (Quorum(), [("bob", False)], True),
        (Quorum(("bob",)), [("Bob", True)], True),
        (Quorum(("bob",)), [("bob", False)], False),
        (Quorum(("bob",)), [("eve", True)], False),
        (Quorum(required=2), [("bob", True), ("eve", True)], True),
        (Quorum(required=2), [("bob", True), ("eve", False)], False),
        (Quorum(required=2), [("bob", True), ("\uff22 o\u200bb", True)], False),
    ],
)
def test_whose_approvals_count(quorum, approvals, is_met):
    assert quorum.is_met_by(approvals) is is_met


@pytest.mark.parametrize(
    ("approvers", "required", "words"),
    [
        ("", 1, "one person"),
        ("", 2, "2 different people"),
        ("a", 1, "a"),
        ("abc", 1, "a, b or c"),
        ("abc", 2, "2 of a, b and c"),
        ("abc", 3, "a, b and c"),
    ],
)
def test_a_quorum_in_words(approvers, required, words):
    assert str(Quorum(tuple(approvers), required)) == words


@pytest.mark.parametrize(
    ("rule", "user", "counted"),
    [
        ("any", "ann", ["ann", "Ann", "bob"]),
        ("only", "ann", ["ann"]),
        ("never", "ann", ["bob"]),
        ("never", "", ["ann", "Ann", "bob"]),
        ("only", None, []),
        ("never", None, []),
    ],
)
def test_a_rule_about_the_calls_own_user_holds_for_approvals_and_grants(rule, user, counted):
    traits, asked = tool(quorum=Quorum(user_rule=rule)), question(person("s", user))
    for name in ("ann", "Ann", "bob"):
        for verified in (True, False):
            counts = name in counted and (verified or rule == "any")
            stored = request(approvals=[(name, verified)])
            assert approval.approval_covers(stored, asked, traits) is counts
            grant = approval.new_grant(asked, [], None, name, verified)
            assert approval.grant_covers(grant, asked, traits.quorum) is counts


@pytest.mark.parametrize(
    ("quorum", "words"),
    [
        (Quorum(user_rule="only"), "the session's user"),
        (Quorum(("bob",), user_rule="only").for_user("ann"), "the user ann, if that is bob"),
        (Quorum(user_rule="never").for_user("ann"), "one person other than the user ann"),
    ],
)
def test_a_rule_about_the_user_in_words(quorum, words):
    assert str(quorum) == words
