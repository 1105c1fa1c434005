import shutil
import subprocess
import time
from datetime import datetime, timedelta

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.slow


def test_the_time_in_the_users_zone_and_in_another(open_example, monkeypatch):
    monkeypatch.setenv("TZ", "Asia/Kolkata")
    assistant, before = open_example("assistant"), time.time()
    for args, hours in (({}, 5.5), ({"timezone": "Asia/Taipei"}, 8)):
        told = assistant.call("get_datetime", args).value
        now = datetime.fromisoformat(told["now"])
        assert now.utcoffset() == timedelta(hours=hours) and told["weekday"] == f"{now:%A}"
        assert int(before) <= now.timestamp() <= time.time()
    for zone in ("臺北", "Asia", "../zone"):
        assert "not a time zone" in assistant.call("get_datetime", {"timezone": zone}).content


def test_the_list_keeps_what_was_added(open_example):
    assistant = open_example("assistant")
    assert assistant.call("list_todos").value == []
    items = [{"text": "到臺北市買茶", "due": "2030-01-31"}, {"text": "007", "due": None}]
    assert [assistant.call("add_todo", item).status for item in items] == ["ok", "ok"]
    assert assistant.call("add_todo", {"text": " "}).status == "error"
    assert assistant.call("add_todo", {"text": "tea", "due": "tomorrow"}).status == "invalid"
    listed = open_example("assistant").call("list_todos").value
    assert listed == [{"id": 1, **items[0]}, {"id": 2, **items[1]}]


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_using_the_examples_leaves_git_clean(examples, open_example):
    def git(*arguments):
        return subprocess.check_output(["git", *arguments], cwd=examples, text=True)

    shutil.copy(ROOT / ".gitignore", examples)
    git("init", "--quiet")
    before = git("ls-files", "--others", "--exclude-standard")
    assert open_example("assistant").call("add_todo", {"text": "tea"}).ok
    shop = open_example("shop")
    assert shop.call("get_order", {"order_id": "A7"}).ok
    assert shop.call("refund", {"order_id": "A7", "amount": 5}).ok
    assert git("ls-files", "--others", "--exclude-standard") == before
    assert "tools/state/shop/.gitignore" in before  # so a clone has the granted folder
