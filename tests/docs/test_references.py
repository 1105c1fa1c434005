"""What the manual's prose points to is there: pages, headings, commands and options."""

import importlib.util
import re
import shlex

import pytest
import typer

from gateway.cli.app import app
from tests.docs.pages import inline, pages, tokens
from tests.install_check import EXTRAS, declared_extras
from tests.support import ROOT

GATEWAY = typer.main.get_command(app)


def anchors(page):
    parts = tokens(page)
    headings = [parts[n + 1].content for n, one in enumerate(parts) if one.type == "heading_open"]
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def links(page):
    """The file and the heading that each link or picture leads to."""
    found = [link.attrs["href"] for link in inline(page, "link_open")]
    found += [image.attrs["src"] for image in inline(page, "image")]
    for path, _, anchor in (one.partition("#") for one in found if not re.match("https?:", one)):
        yield ((ROOT / page).parent / path).resolve() if path else ROOT / page, anchor


def options(command):
    return {name for one in command.params for name in (*one.opts, *one.secondary_opts)}


@pytest.mark.parametrize("page", list(pages()))
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{target.name}#{anchor}"


@pytest.mark.parametrize("page", list(pages()))
def test_commands_in_prose_exist(page):
    for span in inline(page, "code_inline"):
        if not span.content.startswith("gateway "):
            continue
        words = shlex.split(re.split(r" \[?-- ", span.content)[0])[1:]
        command = GATEWAY
        while words and hasattr(command, "commands") and re.fullmatch("[a-z][a-z-]*", words[0]):
            assert words[0] in command.commands, span.content
            command = command.commands[words.pop(0)]
        command = command.commands["serve"] if command.name == "mcp" else command
        named = set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", " ".join(words)))
        assert named <= options(command) | {"--help"}, span.content


@pytest.mark.parametrize("page", list(pages()))
def test_scripts_and_targets_in_prose_exist(page):
    makefile = (ROOT / "Makefile").read_text(encoding="utf-8")
    for span in inline(page, "code_inline"):
        if module := re.match(r"python -m ((?:tests|benchmarks)[\w.]*)", span.content):
            assert importlib.util.find_spec(module[1]), span.content
        elif script := re.match(
            r"(?:python )?((?:tests|benchmarks|gateway)/[\w./-]+)", span.content
        ):
            assert (ROOT / script[1]).exists() or re.search("[A-Z]{4}", script[1]), span.content
        elif target := re.match(r"make (\w+)", span.content):
            assert f"\n{target[1]}:" in makefile, span.content


def command_names(command, name):
    if not hasattr(command, "commands") or command.invoke_without_command:
        yield name
    for word, below in getattr(command, "commands", {}).items():
        yield from command_names(below, f"{name} {word}")


def test_the_commands_page_names_every_command():
    spans = [span.content for span in inline("docs/commands.md", "code_inline")]
    named = {match[0] for span in spans if (match := re.match(r"gateway( [a-z][a-z-]*)+", span))}
    assert not set(command_names(GATEWAY, "gateway")) - named


def test_the_install_section_names_every_extra():
    named = {span.content for span in inline("docs/getting-started.md", "code_inline")}
    assert not set(declared_extras()) - named
    assert set(declared_extras()) == set(EXTRAS)


def test_the_readme_leads_to_every_page():
    linked = {target for target, _ in links("README.md")}
    assert not set(ROOT.glob("docs/*.md")) - linked
