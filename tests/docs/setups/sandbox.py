import os

from tests.docs.hooks import instead

REPORT = """
from gateway import Gateway

def report():
    return open({path!r}).read()

policy = {{"version": 1, "name": "sales", "tools": {{"report": {{"effect": "read"}}}}}}
with Gateway(policy, tools=[report]) as gateway:
    gateway.session().call("report", {{}})
"""
SAVE_REPORT = """

def save_report(path: str, text: str) -> None:
    Path(path).write_text(text)
"""


def prepare(reader):
    reader.write("shop.py", (reader.folder / "shop.py").read_text() + SAVE_REPORT)
    (reader.folder / "catalog").mkdir()
    reader.write("orders.py", "def connect():\n    pass\n")
    os.environ["PAYMENTS_KEY"] = "a-test-key"


@instead("The sandbox stopped")
def a_refusal(reader):
    canary = reader.root / "sales.csv"
    canary.touch()
    reader.swap("/srv/sales.csv", str(canary))
    reader.write("report.py", REPORT.format(path=str(canary)))
    return reader.sh("python report.py 2>&1")
