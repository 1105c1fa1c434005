"""Every example in every Markdown file works as printed. CONTRIBUTING.md has the conventions."""

import contextlib
from pathlib import Path

import pytest

from tests.docs.hooks import setup_name, setup_of
from tests.docs.pages import examples, pages
from tests.docs.reader import Reader

pytestmark = pytest.mark.slow

PAGES = list(pages())
SLOW_PAGES = {"docs/deployment.md", "docs/users.md"}


def follow(page, reader):
    prepare, hooks = setup_of(page)
    found = examples(page)
    for hook in hooks:
        assert any(hook.piece in one.text for one in found), f"No example has {hook.piece!r}."
    prepare(reader)
    for example in found:
        reader.example = example
        try:
            _follow_one(reader, [hook for hook in hooks if hook.piece in example.text])
        except BaseException as error:
            error.add_note(f"In the example at {page}:{example.line}")
            raise


def _follow_one(reader, hooks):
    def run(moment):
        return [hook.function(reader) for hook in hooks if hook.moment == moment]

    run("before")
    if not (results := run("instead")):
        reader.follow(reader.example)
    for printed in results:
        if printed is not None:
            reader.shows(reader.example.shown or reader.example.text, printed)
    run("after")


def _with_tier(page):
    return pytest.param(page, marks=[pytest.mark.slow] if page in SLOW_PAGES else [])


@pytest.mark.parametrize("page", [_with_tier(page) for page in PAGES if examples(page)])
def test_a_page_works_as_printed(page, tmp_path):
    with contextlib.ExitStack() as stack:
        follow(page, Reader(tmp_path.resolve(), stack))


def test_every_setup_has_its_page():
    setups = {path.stem for path in Path(__file__).with_name("setups").glob("*.py")}
    assert setups <= {setup_name(page) for page in PAGES}
