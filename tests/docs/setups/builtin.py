from gateway import Gateway
from tests.docs.hooks import after


def prepare(reader):
    reader.write("workspace/notes.txt", "Hello.")


@after("name: reader")
def it_decides_as_described(reader):
    session = Gateway("policy.yaml").session()
    assert "Hello." in session.call("read_file", {"path": "workspace/notes.txt"}).content
    assert session.check("read_file", {"path": "workspace/.env"}).verdict == "deny"
    assert session.check("run_command", {"command": "ls | wc -l"}).verdict == "allow"
    assert session.check("run_command", {"command": "ls; touch x"}).verdict == "ask"
