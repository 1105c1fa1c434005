"""Modules that a tool imports only when it is called."""

import pytest

from tests.sandbox.kit import run_script, write

pytestmark = pytest.mark.slow

MAIN = """
    import shop.tools
    from gateway import Gateway
    policy = {"version": 1, "name": "t", "tools": {"tool": {"effect": "read"}}}
    print(Gateway(policy, tools=[shop.tools.tool]).session().call("tool", {}).content)
"""


def answer(folder, body, files, top=""):
    tools = f"{top}\ndef tool():\n    {body}"
    write(folder, {"main.py": MAIN, "shop/__init__.py": "", "shop/tools.py": tools, **files})
    return run_script(folder).strip()


def test_a_folder_with_no_init_file_can_be_imported_from(tmp_path):
    files = {
        "utils/money.py": "from .deep import rates\nRATE = rates.EUR",
        "utils/deep/rates.py": "import tables.eur\nEUR = tables.eur.RATE",
        "tables/eur.py": "RATE = 7",
    }
    assert answer(tmp_path, "from utils.money import RATE; return RATE", files) == "7"


@pytest.mark.parametrize("path", ["utils/key.txt", "other/code.py"])
def test_that_opens_nothing_else(tmp_path, path):
    files = {"utils/money.py": "", path: "canary"}
    told = answer(tmp_path, f"import utils.money; return open({path!r}).read()", files)
    assert "does not allow" in told
    assert "canary" not in told


@pytest.mark.parametrize("top", ["", "__import__('shop.state')"])
@pytest.mark.parametrize("statement", ["from . import state", "from shop import state"])
def test_a_change_to_its_variables_is_not_lost_in_silence(tmp_path, statement, top):
    body = f"{statement}; state.ITEMS.append(1)"
    assert "discarded" in answer(tmp_path, body, {"shop/state.py": "ITEMS = []"}, top)


def test_what_modules_do_to_each_other_on_import_is_no_change(tmp_path):
    files = {"registry.py": "ITEMS = []", "plugin.py": "import registry\nregistry.ITEMS.append(1)"}
    body = "import registry; import plugin; return len(registry.ITEMS)"
    assert answer(tmp_path, body, files) == "1"


def test_a_module_that_was_edited_meanwhile_asks_for_a_restart(confined, tmp_path, monkeypatch):
    def rate() -> int:
        import edited_rates

        return edited_rates.EUR

    write(tmp_path, {"edited_rates.py": "EUR = 1", "draft": "EUR = 2"})
    monkeypatch.syspath_prepend(tmp_path)
    session = confined(rate)
    assert session.call("rate", {}).content == "1"
    (tmp_path / "draft").replace(tmp_path / "edited_rates.py")
    assert "restart the program" in session.call("rate", {}).content
