import re

from tests.docs.hooks import instead
from tests.support import ROOT


@instead("1 QUEUE")
def the_diagram_names_real_files(reader):
    paths = re.findall(r"\b[a-z]+/(?:\w+\.py)?", reader.example.text)
    assert paths
    assert [path for path in paths if not (ROOT / "gateway" / path).exists()] == []
