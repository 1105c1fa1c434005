"""The Claude Agent SDK: `options = guard(session, options)`."""

from __future__ import annotations

import asyncio
import dataclasses
import sys
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any, TypeVar, cast

from gateway.adapters import versions
from gateway.adapters.frameworks.tools import adopt
from gateway.adapters.hook import client, client_policy, protected_paths
from gateway.adapters.hook.bridge import Bridge, check_call, note_prompt
from gateway.adapters.hook.client_call import LONGEST_CALL, ClientRunner, decision, unreported
from gateway.adapters.hook.settings import SdkSettings
from gateway.adapters.wire import Json, member
from gateway.base.async_caller import AsyncCaller
from gateway.base.caller import async_caller
from gateway.base.errors import GatewayError, needs_extra
from gateway.core.refusals import Code, Refusal
from gateway.policy.document import Document
from gateway.policy.model import PolicyFile
from gateway.runtime.messages import NO_WAIT, WAIT
from gateway.runtime.session import RuntimeSession

try:
    from claude_agent_sdk import ClaudeAgentOptions, HookMatcher

    from gateway.adapters.hook import sdk_tools
    from gateway.adapters.hook.sdk_usage import UsageMirror
except ModuleNotFoundError as error:
    raise ImportError(f"This {needs_extra('claude')}.") from error

if TYPE_CHECKING:
    from gateway.api.session import Session

T = TypeVar("T")

OWN_SERVER = "gateway"
# The policy's name for each tool that the gateway runs, by its server and Claude Code's name.
Served = dict[tuple[str, str], str]


def guard(
    session: Session, options: ClaudeAgentOptions | None = None, *, wait: bool = True
) -> ClaudeAgentOptions:
    """Return a copy of `options` under which every tool call goes through `session`.

    With `wait=False`, a call that needs a person ends the run, and resuming it continues the call.
    """
    versions.require("claude-agent-sdk")
    options = options or ClaudeAgentOptions()
    settings = SdkSettings(options)
    settings.require_hooks()
    inner = session._session
    options, served = _guard_servers(inner, options, wait)
    options, usage = _within_limits(inner, options)
    hooks = _Hooks(inner, settings, served, usage, wait)
    matchers: dict[Any, list[HookMatcher]] = dict(options.hooks or {})
    ours = {event: HookMatcher(hooks=[cast(Any, hooks.after)]) for event in client.REPORTS}
    for event, hook in (("PreToolUse", hooks.before), ("UserPromptSubmit", hooks.on_prompt)):
        ours[event] = HookMatcher(None, [cast(Any, hook)], LONGEST_CALL, on_failure="block")
    for event, matcher in ours.items():
        matchers[event] = [*matchers.get(event, ()), matcher]
    return dataclasses.replace(options, hooks=matchers)


def _guard_servers(
    session: RuntimeSession, options: ClaudeAgentOptions, wait: bool
) -> tuple[ClaudeAgentOptions, Served]:
    runtime = session.runtime
    listed = runtime.current_policy().file.tools
    given = options.mcp_servers
    servers: dict[str, Any] = dict(given) if isinstance(given, dict) else {}
    tables: dict[str, dict[str, str]] = {}
    functions, opaque = [], []
    for server, config in servers.items():
        if config.get("type") != "sdk":
            continue
        if (found := sdk_tools.functions_in(config["instance"])) is None:
            opaque.append(sdk_tools.client_name(server, ""))
            continue
        table = tables[server] = {}
        for source, definition in found:
            full = sdk_tools.client_name(server, source.name)
            is_bare = source.name in listed and full not in listed
            name = table[source.name] = source.name if is_bare else full
            functions.append(sdk_tools.spec_of(name, source, definition))
    run_here = {
        name: entry
        for name, entry in runtime.policy.tools.items()
        if not isinstance(entry.tool.runner, ClientRunner)
    }
    runtime.loader.serve_client(
        _ClientPolicy({*run_here, *(tool.name for tool in functions)}, opaque)
    )
    adopt(session, functions, unlisted=True)
    own = {
        entry.alias: name
        for name, entry in run_here.items()
        if not (entry.tool.reply is sdk_tools.read_result or entry.tool.host_only)
    }
    if own:
        if OWN_SERVER in servers or not (isinstance(given, dict) or not given):
            raise GatewayError(
                f"The gateway's own tools are served as `{OWN_SERVER}`, so `mcp_servers` must be "
                "a dict without that name. Pass the options from before `guard`."
            )
        tables[OWN_SERVER] = own
        allowed = [*options.allowed_tools, f"mcp__{OWN_SERVER}"]
        options = dataclasses.replace(options, allowed_tools=allowed)
    for server, table in tables.items():
        instance = sdk_tools.guarded_server(server, session, table, functions, wait)
        servers[server] = {"name": server, **servers.get(server, {}), "type": "sdk"}
        servers[server]["instance"] = instance
    served = {
        (server, sdk_tools.client_name(server, tool)): name
        for server, table in tables.items()
        for tool, name in table.items()
    }
    return dataclasses.replace(options, mcp_servers=servers or given), served


@dataclasses.dataclass(frozen=True)
class _ClientPolicy:
    run_here: Collection[str]
    opaque: Collection[str]  # the prefixes of in-process servers whose functions can't be reached

    def __call__(self, document: Document, file: PolicyFile) -> client_policy.Fitted:
        # A name of any other form is for a tool that a different agent may bring.
        theirs = [n for n in file.tools if n[0].isupper() or n.startswith("mcp__")]
        names = [name for name in theirs if name not in self.run_here]
        return client_policy.fit(document, file, names, list(self._faults(file, names)))

    def _faults(self, file: PolicyFile, names: list[str]) -> Iterator[client_policy.Fault]:
        for key in {"repeats", *(["result_length"] if names else [])}:
            if key in file.limits.model_fields_set:
                fix = "Remove it. `limits.steps`, `limits.calls` and budgets work here."
                yield ("limits", key), f"The Claude Agent SDK can't enforce `limits.{key}`.", fix
        for name in names:
            stated = file.tools[name].model_fields_set | file.defaults.model_fields_set
            if name.startswith(tuple(self.opaque)) and "sandbox" not in stated:
                message = f"`{name}` is on a hand-built server, so it can't run in the sandbox."
                fix = "Use create_sdk_mcp_server, or give it `sandbox: none` to run it unconfined."
                yield ("tools", name), message, fix


def _within_limits(
    session: RuntimeSession, options: ClaudeAgentOptions
) -> tuple[ClaudeAgentOptions, UsageMirror | None]:
    limits = session.runtime.policy.file.limits
    if "steps" in limits.model_fields_set:
        turns = min(limits.steps, options.max_turns or limits.steps)
        options = dataclasses.replace(options, max_turns=turns)
    left = session.models.left()
    newest = options.continue_conversation and not options.resume and not options.session_store
    if options.enable_file_checkpointing or newest:
        if left is not None:
            raise GatewayError(
                "A budget caps model spend, which can't be metered with "
                "`enable_file_checkpointing` or `continue_conversation`. Use `resume` instead."
            )
        return options, None
    usage = UsageMirror(session, options.session_store)
    options = dataclasses.replace(
        options, session_store=cast(Any, usage), session_store_flush="eager"
    )
    if left is not None and left > 0:  # the transcript lags, and Claude Code's own count does not
        cap = min(float(left), options.max_budget_usd or float(left))
        options = dataclasses.replace(options, max_budget_usd=cap)
    return options, usage


class _Hooks:
    def __init__(
        self,
        session: RuntimeSession,
        settings: SdkSettings,
        served: Served,
        usage: UsageMirror | None,
        wait: bool,
    ) -> None:
        self._session, self._served, self._usage = session, served, usage
        self._wait, self._settings = wait, settings
        self._bridge = Bridge()
        self._watched: set[tuple[Any, str]] = set()

    async def before(self, event: Json, *_: object) -> Json:
        check_call(event)
        self._watch(sys._getframe(1).f_locals.get("self"), event["session_id"])
        why = await self._offload(self._exhausted)
        own = self._own_name(event)
        if own and not why:
            return await self._before_own(own, event)
        settings, runtime = self._settings, self._session.runtime
        context = protected_paths.rule_context(
            runtime, settings.project, settings.config, settings.named_files
        )
        refusal = Refusal(Code.MODEL_BUDGET, "budgets", {"detail": why}) if why else None
        options = dataclasses.replace(WAIT if self._wait else NO_WAIT, refusal=refusal)
        event = event | {"tool_name": own or event["tool_name"]}
        call = self._bridge.begin(self._session, event, context, AsyncCaller(), options)
        try:
            answer = await asyncio.wrap_future(call.answer)
        except asyncio.CancelledError:
            call.caller.cancel()
            raise
        return answer | {"continue_": False, "stopReason": why} if why else answer

    async def after(self, event: Json, *_: object) -> Json:
        with async_caller() as caller:
            await self._bridge.observe(event, caller)
        return {}

    async def on_prompt(self, event: Json, *_: object) -> Json:
        if why := await self._offload(self._exhausted):
            return {"decision": "block", "reason": why}
        await self._offload(lambda: note_prompt(self._session, event))
        return {}

    def _watch(self, query: Any, session: str) -> None:
        """Settle running calls when the SDK's reader ends, as a cancelled run sends no event."""
        reader = getattr(query, "_read_task", None)
        if reader is None or (reader, session) in self._watched:
            return

        def ended(_: object) -> None:
            self._watched.discard((reader, session))
            for call in self._bridge.calls():
                if call.session == session:
                    call.report(unreported("the run ended before Claude Code reported"))

        self._watched.add((reader, session))
        reader.add_done_callback(ended)

    def _own_name(self, event: Json) -> str | None:
        """The server counts too, since a tool on another server can have the same full name."""
        server = member(event, "mcp_server")
        if server.get("source") != "sdk":
            return None
        return self._served.get((server["name"], event["tool_name"]))

    async def _before_own(self, name: str, event: Json) -> Json:
        """The tool's server decides and runs the call. Only a pause has to begin in the hook."""
        session, args = self._session, event["tool_input"]
        with async_caller() as caller:
            if self._wait or (await session.acheck(name, args, caller)).verdict != "ask":
                return {}
            key = session.key_for(event["tool_use_id"])
            result = (await session.submit(name, args, caller, key, NO_WAIT)).result
        # If the call has ended meanwhile, the server gives its stored result.
        return decision("defer" if result.status == "pending" else "allow")

    async def _offload(self, work: Callable[[], T]) -> T:
        with async_caller() as caller:
            return await self._session.runtime.store.offload(caller, work)

    def _exhausted(self) -> str | None:
        if self._usage is not None:
            return self._usage.exhausted()
        return "Model usage can't be metered here." if self._session.models.capped else None
