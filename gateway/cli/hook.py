"""`gateway hook`: guarding the tools that Claude Code runs."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Annotated

import typer

from gateway.adapters.hook import client
from gateway.base.text import visible
from gateway.cli.common import FINDING, StoreOption, fail

app = typer.Typer(help="Guard Claude Code's tools with a hook.", no_args_is_help=True)

PolicyArgument = Annotated[Path, typer.Argument(metavar="POLICY", help="The policy file.")]
PrincipalOption = Annotated[
    str, typer.Option("--as", help="The principal. Default: the policy's only one.")
]
InboxOption = Annotated[
    bool, typer.Option("--inbox", help="Ask through `gateway approvals`, never in Claude Code.")
]
_END_USER = "The end user for whom Claude Code acts."
TenantOption = Annotated[str, typer.Option(help="That user's organization.")]
UserOption = Annotated[bool, typer.Option("--user", help="Your settings for every project.")]
SettingsOption = Annotated[
    Path | None,
    typer.Option(
        "--settings", metavar="FILE", help="Default: .claude/settings.local.json in this folder."
    ),
]


@app.command("claude-code")
def answer_event(
    policy: PolicyArgument,
    store: StoreOption = None,
    principal: PrincipalOption = "",
    inbox: InboxOption = False,
    user: Annotated[str, typer.Option(help=_END_USER)] = "",
    tenant: TenantOption = "",
) -> None:
    """Answer the hook event on stdin. Exit 2 blocks the call."""
    raise SystemExit(client.relay(str(policy), str(store or ""), principal, inbox, user, tenant))


@app.command()
def install(
    policy: PolicyArgument,
    store: StoreOption = None,
    principal: PrincipalOption = "",
    inbox: InboxOption = False,
    end_user: Annotated[str, typer.Option(help=_END_USER)] = "",
    tenant: TenantOption = "",
    user: UserOption = False,
    settings: SettingsOption = None,
) -> None:
    """Check the policy, and add the hook to Claude Code's settings."""
    from gateway.adapters.hook import service
    from gateway.adapters.hook import settings as editing
    from gateway.store.location import for_settings

    path = _settings_file(user, settings)
    with contextlib.closing(service.open_runtime(str(policy), store)) as runtime:
        service.choose_principal(runtime, principal)
        arguments = [os.path.abspath(policy), "--store", for_settings(runtime.store.place)]
    for option, name in {"--as": principal, "--user": end_user, "--tenant": tenant}.items():
        if len(name) > 200 or not name.isprintable():
            fail("A principal, user or tenant must be printable text of up to 200 characters.")
        arguments += [option, name] if name else []
    arguments += ["--inbox"] if inbox else []
    editing.install(path, editing.hook_command(arguments))
    print(visible(f"The hook is in {path}. Restart Claude Code to be sure that it applies."))


@app.command()
def uninstall(user: UserOption = False, settings: SettingsOption = None) -> None:
    """Take the hook out of Claude Code's settings."""
    from gateway.adapters.hook import settings as editing

    path = _settings_file(user, settings)
    if not editing.uninstall(path):
        fail(f"The hook is not in {path}. Name its file with --user or --settings.", FINDING)
    print(visible(f"The hook is no longer in {path}."))


@app.command("policy")
def print_policy() -> None:
    """Print a policy for Claude Code to start from."""
    package = Path(client.__file__).parent
    # A wheel carries it, and a checkout has it among the other policies.
    places = (package / "claude-code.yaml", package.parents[2] / "policies/claude-code.yaml")
    print(next(filter(Path.is_file, places)).read_text(encoding="utf-8"), end="")


@app.command()
def stop() -> None:
    """End your hooks' background processes. The next event starts one again."""
    try:
        client.enter_socket_folder()
        connections = list(filter(None, (client.connect(s.name) for s in Path().glob("*.sock"))))
        for connection in connections:
            client.exchange(connection, client.STOP)
    except OSError as error:
        fail(str(error), FINDING)
    print(f"Stopped {len(connections)}.")


def _settings_file(user: bool, stated: Path | None) -> Path:
    from gateway.adapters.hook.protected_paths import config_folder

    if user and stated:
        fail("Give either --user or --settings.")
    if user:
        return config_folder(os.environ.get("CLAUDE_CONFIG_DIR")) / "settings.json"
    return (stated or Path(".claude/settings.local.json")).absolute()
