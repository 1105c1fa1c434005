import re

import pytest

from tests.adapters.loopback import calls, says
from tests.support import ROOT, logged_calls

PAGE = (ROOT / "docs/frameworks.md").read_text()
BEGINNING, *RECIPES = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda code: re.findall(r"session\.(\w+)", code)[0])
def test_a_recipe_works_as_printed(recipe, server, tmp_path, monkeypatch, capsys):
    (tmp_path / "policy.yaml").write_text(re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[0])
    monkeypatch.chdir(tmp_path)
    for provider in ("anthropic", "openai"):
        monkeypatch.setenv(f"{provider.upper()}_API_KEY", "test")
        monkeypatch.setenv(f"{provider.upper()}_BASE_URL", server.base_url(provider))
    server.play(calls(("get_order", {"order_id": "A7"})), says("shipped"))
    script = {"__name__": "__main__"}
    try:
        exec(compile(BEGINNING + recipe, "recipe.py", "exec", dont_inherit=True), script)
    finally:
        script["session"]._conversation.engine.close()
    assert capsys.readouterr().out == "shipped\n"
    [call] = logged_calls()
    assert call["status"] == "ok" and call["isolation"] != "none"
