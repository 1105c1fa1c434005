"""Whose call a replay key leads to, who may resume a call, and who shares what."""

import dataclasses

import pytest

from gateway.core.identity import is_named_user, subject_of
from gateway.core.ownership import find_earlier, why_not_resume
from gateway.core.states import CallState
from tests.core.values import ANN, person, row


@pytest.mark.parametrize(
    ("maker", "sender", "found", "may_be_repeat"),
    [
        (ANN, person("other", "ann", "new context"), True, False),
        (ANN, person("other", "bob"), False, False),
        (ANN, person("other"), False, True),
        (person("a"), person("b", "ann"), False, True),
        (person("a"), person("b"), True, False),
        (person("a"), person("b", context="other"), False, True),
        (person("a"), person("a", context="other"), True, False),
        (person("a"), person("child", context="other", root="a"), True, False),
        (person("a", context="ann"), person("b", "ann"), False, True),
    ],
)
def test_whose_call_a_key_leads_to(maker, sender, found, may_be_repeat):
    call = row(maker)
    assert find_earlier(sender, [call]) == (call if found else None, may_be_repeat)
    assert why_not_resume(sender, maker, call) == (None if found else "owner")


def test_a_call_with_no_subject_belongs_only_to_its_own_root_session():
    nobody = dataclasses.replace(person("a"), subject="")
    assert nobody.owns("a", "") and not nobody.owns("b", "")


def test_the_senders_own_subject_wins_over_another_call_of_its_root_session():
    sender = person("a")
    of_root, of_subject = row(person("a", context="old"), id="1"), row(person("b"), id="2")
    assert find_earlier(sender, [of_root, of_subject]) == (of_subject, False)
    assert find_earlier(sender, [of_subject, of_root]) == (of_subject, False)


def test_a_call_that_never_started_cannot_be_repeated():
    assert find_earlier(ANN, []) == (None, False)
    assert find_earlier(ANN, [row(person("a"), CallState.REFUSED)]) == (None, False)


def test_a_user_of_the_same_name_in_another_tenant_or_role_cannot_resume():
    assert why_not_resume(person("b", "ann", tenant="acme"), ANN, row(ANN)) == "owner"
    assert why_not_resume(person("b", "ann", principal="clerk"), ANN, row(ANN)) == "principal"


@pytest.mark.parametrize(("scopes", "why"), [("", "scopes"), ("r", "scopes"), ("rw", None)])
def test_resuming_takes_every_scope_of_the_maker(scopes, why):
    maker = person("a", "ann", scopes="rw")
    assert why_not_resume(person("b", "ann", scopes=scopes), maker, row(maker)) == why


def test_a_session_loses_the_scopes_that_its_principal_has_lost():
    principals = {"clerk": frozenset("rx"), "": frozenset("w")}
    assert person("a", principal="clerk", scopes="rw").scopes_under(principals) == {"r"}
    assert person("a", principal="gone", scopes="rw").scopes_under(principals) == set()
    assert person("a", scopes="rw").scopes_under(principals) == {"w"}


def test_a_context_never_passes_for_a_user_and_sorts_first():
    context, user = subject_of(None, "zoe"), subject_of("", "zoe")
    assert context < user and is_named_user(user) and not is_named_user(context)


def test_who_must_approve_a_repeat_after_an_unknown_outcome():
    def scopes(effect, *names):
        return {person("s", user, tenant=tenant).unknown_scope(effect) for user, tenant in names}

    colleagues = [("ann", "acme"), ("bob", "acme")]
    assert len(scopes("irreversible", *colleagues)) == 1
    assert len(scopes("write", *colleagues)) == 2
    assert len(scopes("irreversible", ("ann", "acme"), ("ann", "other"))) == 2
    assert len(scopes("write", ("acme", None), (None, "acme"), (None, None))) == 3
    assert scopes("write", (None, None)) == scopes("irreversible", ("ann", None)) == {""}


@pytest.mark.parametrize(
    "names", [{}, {"user": "ann"}, {"tenant": "acme"}, {"user": "ann", "tenant": "acme"}]
)
def test_a_record_holds_only_the_names_that_were_given(names):
    assert person("s", **names).user_fields() == names
