"""`gateway init`: a first policy, from a Python file, a file of definitions or an MCP server."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gateway.base.text import counted, shorten, visible
from gateway.cli.common import StoreOption, fail, print_table
from gateway.cli.dry_options import say

if TYPE_CHECKING:
    from gateway.workbench.init_survey import Candidate, Proposal, Survey

_NAMELESS = {"tools", "tool", "main", "app", "agent", "server", "functions", "definitions", "mcp"}


def _grant(what: str, metavar: str) -> Any:
    return typer.Option(metavar=metavar, help=f"Let a local MCP server {what}.")


def init_command(
    source: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE | URL | -- SERVER COMMAND…",
            help="A .py file of tools, a .json file of definitions, or an MCP server.",
        ),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE")] = Path("policy.yaml"),
    name: Annotated[str | None, typer.Option(help="The policy's name.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
    hints: Annotated[
        bool | None,
        typer.Option("--accept-hints/--ignore-hints", help="Do not ask about a server's hints."),
    ] = None,
    read: Annotated[list[Path] | None, _grant("read this", "PATH")] = None,
    write: Annotated[list[Path] | None, _grant("change this", "PATH")] = None,
    network: Annotated[list[str] | None, _grant("reach this", "HOST")] = None,
    env: Annotated[list[str] | None, _grant("see this variable", "NAME")] = None,
    header: Annotated[
        list[str] | None,
        typer.Option(metavar="'NAME: TEXT'", help="For a URL. ${VARIABLE} stands for a secret."),
    ] = None,
    store: StoreOption = None,
) -> None:
    """Write a first policy, with tests. A Python file is imported, but no tool is run."""
    from gateway.workbench import init_survey
    from gateway.workbench.init import write_policy

    if os.path.lexists(output) and not force:
        fail(f"{output} exists. Name another file with --output, or replace it with --force.")
    if not output.absolute().parent.is_dir():
        fail(f"There is no folder {output.parent} to write the policy in.")
    first, folder = source[0], output.absolute().parent.resolve()
    is_url = first.startswith(("http://", "https://"))
    is_command = "--" in sys.argv and not is_url
    paths = {"read": read or (), "write": write or ()}
    grants = {key: [os.path.relpath(p.resolve(), folder) for p in paths[key]] for key in paths}
    grants |= {"network": network or [], "env": env or []}
    grants = {key: given for key, given in grants.items() if given}
    if len(source) > 1 and not is_command:
        fail("Name one file or URL. An MCP server's command goes after `--`.")
    if (grants and not is_command) or (header and not is_url):
        fail("--read, --write, --network and --env go with a command, and --header with a URL.")
    if is_url and re.match(r"\w+://[^/@]*:(?!\$\{)[^/@]*@", first):
        fail("That would save a password in the policy. Write ${VARIABLE} for it, in quotes.")
    if is_url:
        settings = {"url": first} | ({"headers": dict(map(_header, header))} if header else {})
        survey = init_survey.survey_server(settings, output, store)
    elif is_command:
        command = _command(source, folder, store)
        survey = init_survey.survey_server({"command": command, "sandbox": grants}, output, store)
    elif os.path.realpath(first) == os.path.realpath(output):
        fail(f"{output} is the file of tools. Name another with --output.")
    elif first.endswith(".py"):
        survey = init_survey.survey_python(Path(first), output, store)
    elif first.lower().endswith(".json"):
        survey = init_survey.survey_definitions(Path(first), output)
    else:
        fail(f"`{first}` is not a .py file, a .json file or a URL. A command goes after `--`.")
    for proposal in survey.proposals if hints is not False else ():
        proposal.accept(proposal.candidates if hints else _confirmed(proposal))
    stem = "" if is_url or is_command else Path(first).stem
    write_policy(survey, name or _name(stem, folder), output, store, replace=force)
    _sum_up(survey, output)


def _header(text: str) -> tuple[str, str]:
    from gateway.base.masking import is_secret_name

    name, colon, value = (part.strip() for part in text.partition(":"))
    if not colon:
        fail("--header takes 'NAME: TEXT'.")
    if is_secret_name(name) and "${" not in value:
        fail(f"That would save a secret in the policy. Write '{name}: ${{VARIABLE}}', in quotes.")
    return name, value


def _command(words: list[str], folder: Path, store: str | None) -> list[str]:
    """Fetch and pin the server's package, and make its paths work from the policy's folder."""
    from gateway.cli.mcp import fetch_server
    from gateway.store import locate

    if os.path.basename(words[0]) not in ("npx", "uvx") and folder == Path.cwd():
        return words
    with contextlib.redirect_stdout(sys.stderr):
        return fetch_server(words, locate(store), upgrade=False, scripts=False)


def _name(stem: str, folder: Path) -> str:
    chosen = folder.name if not stem or stem.lower() in _NAMELESS else stem
    return re.sub(r"[^\w.-]+", "-", chosen).strip("-") or "agent"


def _confirmed(proposal: Proposal) -> Sequence[Candidate]:
    candidates, width = proposal.candidates, shutil.get_terminal_size().columns
    say((f"{proposal.claim}:", "bold"))
    for number, candidate in enumerate(candidates, 1):
        start = visible(f"{number:>4}  {candidate.tool.name}  ")
        about = visible(" ".join(candidate.tool.description.split()))
        say(start, shorten(about, max(width - len(start) - 1, 1)))
    while True:
        try:
            answer = input("Let them run unasked? yes, no, or `except 2 5` [no]: ").lower().strip()
        except EOFError:
            say("no")
            return ()
        if answer in ("", "n", "no", "y", "yes"):
            say()
            return candidates if answer.startswith("y") else ()
        held = {int(number) for number in re.findall(r"[0-9]{1,6}", answer)}
        if re.fullmatch(r"except[\s,]*([0-9]{1,6}[\s,]+)*[0-9]{1,6}", answer) and (
            min(held) >= 1 and max(held) <= len(candidates)
        ):
            say()
            return [one for number, one in enumerate(candidates, 1) if number not in held]
        say(f"Answer yes or no, or `except` and numbers from 1 to {len(candidates)}.")


def _sum_up(survey: Survey, output: Path) -> None:
    rows = [(one.tool.name, one.effect, _granted(survey, one)) for one in survey.candidates]
    print_table(("TOOL", "EFFECT", "SANDBOX"), rows)
    for candidate in survey.candidates:
        for note in dict.fromkeys(candidate.notes):
            say(("To do", "yellow"), f": `{candidate.tool.name}`: {note}")
    for tool, why in survey.left_out.items():
        say(("Left out", "yellow"), f": `{tool}`. {why}")
    asking = sum(one.effect == "irreversible" for one in survey.candidates)
    say()
    say(
        (f"Wrote {output}", "green"),
        f" for {counted(len(rows), 'tool')}, of which {asking} will ask a person first. Next:",
    )
    path = shlex.quote(str(output))
    say(f"  gateway test {path}")
    if "schemas" not in survey.source:
        say(f"  gateway {'mcp' if 'mcp' in survey.source else 'run'} {path}")


def _granted(survey: Survey, candidate: Candidate) -> str:
    if "mcp" in survey.source:
        return "the server's"
    settings = survey.default_sandbox if candidate.sandbox is None else candidate.sandbox
    grants = [f"{key} {', '.join(v)}" for key, v in (settings or {}).items() if key != "mode"]
    return "; ".join(grants) or "no grants"
