"""What a newcomer is told when a tool lacks a grant."""

import os

import pytest

from gateway import Gateway, PolicyError
from gateway.sandbox.config import Access
from gateway.sandbox.denials import DenialExplainer


def setting(name: str) -> str:
    return os.getenv(name, "unset")


def required(name: str) -> str:
    return os.environ[name]


@pytest.mark.slow
def test_a_withheld_variable_is_named_once_and_only_to_the_operator(confined, monkeypatch, capsys):
    monkeypatch.setenv("SHOP_REGION", "north")
    monkeypatch.setenv("SHOP_FLOOR", "2")
    session = confined(setting, required, env=["SHOP_FLOOR"])
    names = ("SHOP_REGION", "SHOP_FLOOR", "SHOP_NOWHERE", "GATEWAY_STORE", "SHOP_REGION")
    results = [session.call("setting", {"name": name}).content for name in names]
    assert results == ["unset", "2", "unset", "unset", "unset"]
    (line,) = capsys.readouterr().err.splitlines()
    assert "`setting`" in line and "`env: [SHOP_REGION]`" in line
    assert "KeyError" in session.call("required", {"name": "SHOP_REGION"}).content
    assert "`env: [SHOP_REGION]`" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("action", "words", "grant"),
    [
        ("create", "must exist first", "write: [/shop/a.json]"),
        ("remove", "belong in a subfolder", None),
        ("write beside", "belong in a subfolder", None),
    ],
)
def test_a_file_beside_the_policy_comes_with_a_way_out(action, words, grant):
    explainer = DenialExplainer(Access(*[frozenset()] * 3), (), ("/shop/policy.yaml",), "/shop")
    blocked = explainer.denial(action, "/shop/a.json")
    assert words in blocked.tried and blocked.grant == grant
    below = explainer.denial(action, "/shop/data/a.json")
    assert (below.tried, below.grant) == (f"{action} /shop/data/a.json", "write: [/shop/data]")


@pytest.mark.parametrize(
    ("grant", "words"),
    [
        (".", "a folder of their own"),
        ("new.json", "belong in a subfolder"),
        ("data/new.json", "grant its folder"),
        ("'*.json'", "are not expanded"),
    ],
)
def test_a_faulty_grant_gets_advice_that_would_load(tmp_path, grant, words):
    policy = tmp_path / "policy.yaml"
    tool = f"setting: {{effect: write, sandbox: {{write: [{grant}]}}}}"
    policy.write_text(f"version: 1\nname: shop\ntools: {{{tool}}}")
    with pytest.raises(PolicyError, match=words):
        Gateway(policy, tools=[setting])


def test_a_missing_policy_says_where_it_was_looked_for(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(PolicyError) as caught:
        Gateway("policy.yaml")
    assert f"working folder, at {tmp_path}/policy.yaml" in str(caught.value)


def make(path: str) -> None:
    with open(path, "w"):
        pass


def test_the_programs_own_folder_is_not_suggested(confined, tmp_path, monkeypatch, capsys):
    (folder := tmp_path / "shop").mkdir()
    monkeypatch.syspath_prepend(folder)
    confined(make).call("make", {"path": str(folder / "new.json")})
    assert f"`write: [{folder}/new.json]`" in capsys.readouterr().err
