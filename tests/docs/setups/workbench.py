import shutil

import yaml

from tests.docs.hooks import after, before


def prepare(reader):
    shutil.copy("shop.py", "tools.py")


@before("gateway run")
def a_question(reader):
    reader.typed = "Where is order A7?\n"


@after("gateway run")
def the_first_policy_lets_a_read_run(reader):
    assert "delivered" in reader.output


@before("tests:")
def for_the_shop(reader):
    shop = (reader.folder / "policies/shop.yaml").read_text(encoding="utf-8")
    reader.base = yaml.safe_load(shop.replace("../", ""))
