"""The command hook's answers: one policy file and one store, for any number of sessions."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from gateway.adapters.hook import client, client_policy, protected_paths
from gateway.adapters.hook.bridge import BadEvent, Bridge, check_call, note_prompt
from gateway.adapters.hook.client_call import CLIENT, ClientCall, unreported
from gateway.adapters.wire import Json, member, text_of
from gateway.base import diagnostics
from gateway.base.caller import Caller, run_blocking
from gateway.base.errors import GatewayError, PolicyError, SessionError, StoreError
from gateway.base.text import visible
from gateway.runtime.messages import CallOptions
from gateway.runtime.runtime import Runtime
from gateway.runtime.session import RuntimeSession, open_session
from gateway.store import Location

_BEAT_SECONDS = 0.2
_UNWATCHED_SECONDS = 3600
# In the other modes, Claude Code is set not to put questions to its user.
_PROMPTING_MODES = ("default", "acceptEdits", "plan")


class Response(NamedTuple):
    code: int = 0
    stdout: str = ""
    stderr: str = ""


def open_runtime(policy: str, store: Location) -> Runtime:
    return Runtime(policy, (), (), store, None, client=client_policy.for_hook)


def choose_principal(runtime: Runtime, stated: str | None) -> str | None:
    principals = list(runtime.policy.principals)
    if stated in principals or (not stated and len(principals) <= 1):
        return stated or next(iter(principals), None)
    if not principals:
        raise SessionError("The policy has no principals. Leave out --as.")
    raise SessionError(f"Choose a principal with --as: {', '.join(principals)}.")


class Service:
    def __init__(
        self, policy: str, store: str, principal: str, user: str = "", tenant: str = ""
    ) -> None:
        self._user, self._tenant = user or None, tenant or None
        self._policy, self._store, self._principal = policy, store, principal
        self.bridge = Bridge()
        self._runtime: Runtime | None = None
        self._policy_stamp: object = None
        self._lock = threading.RLock()
        self._clients: dict[ClientCall, Callable[[], bool]] = {}

    def answer(
        self, raw: bytes, variables: Mapping[str, str], inbox: bool, beat: Callable[[], bool]
    ) -> Response:
        """`beat` tells the hook that the daemon is alive, and returns whether the hook waits."""
        kind = None
        try:
            event = self._read(raw)
            kind = event["hook_event_name"]
            if kind == "PreToolUse":
                return _response(self._decide(event, variables, inbox, beat))
            if kind not in client.REPORTS:
                raise BadEvent(f"The hook does not handle `{kind}`. Run `gateway hook install`.")
            run_blocking(self.bridge.observe(event, Caller()))
            if kind == "UserPromptSubmit":
                with self._lock:
                    note_prompt(self._session(event), event)
            return Response()
        except Exception as error:
            why = str(error) if isinstance(error, GatewayError) else repr(error)
            diagnostics.error("hook_failed", "{error}", error=why)
            text = visible(f"gateway: no tool may run until this is fixed. {why}\n", keep="\n")
            return Response(client.WARN if kind in client.REPORTS else client.BLOCK, "", text)

    def settle_orphans(self) -> None:
        """Settle the calls of a Claude Code that was killed, and so sends no further event."""
        calls = self.bridge.calls()
        for call, is_there in list(self._clients.items()):
            if call not in calls:
                del self._clients[call]
            elif not is_there():
                call.report(unreported("Claude Code went away before it reported"))

    def close(self) -> None:
        self.bridge.abandon()
        with self._lock:
            if self._runtime is not None:
                self._runtime.close()
            self._runtime = None

    def _read(self, raw: bytes) -> Json:
        try:
            event = json.loads(raw)
        except (ValueError, RecursionError) as error:
            raise BadEvent(f"The hook's input is not JSON that it can read: {error}.") from None
        if not isinstance(event, dict) or not text_of(event.get("hook_event_name")):
            raise BadEvent("The hook's input has no `hook_event_name`.")
        return event

    def _decide(
        self, event: Json, variables: Mapping[str, str], inbox: bool, beat: Callable[[], bool]
    ) -> Json:
        check_call(event)
        prompts = event.get("permission_mode", "default") in _PROMPTING_MODES
        client_asks = prompts and not inbox and variables["CLAUDE_CODE_SESSION_ATTENDED"] != "0"
        project = variables["CLAUDE_PROJECT_DIR"] or event["cwd"]
        config, settings = variables["CLAUDE_CONFIG_DIR"], variables[client.SETTINGS_VARIABLE]
        client_asks = client_asks and not protected_paths.has_permission_hook(
            project, config, settings
        )
        with self._lock:
            session = self._session(event)
            context = protected_paths.rule_context(session.runtime, project, config, [settings])
            options = CallOptions(asking_client=CLIENT if client_asks else None)
            call = self.bridge.begin(session, event, context, Caller(), options)
        while True:
            try:
                answer = call.answer.result(_BEAT_SECONDS)
                break
            except TimeoutError:
                if not beat():
                    call.caller.cancel()
        self._clients[call] = _watch(variables["CLAUDE_PID"])
        return answer

    def _session(self, event: Json) -> RuntimeSession:
        runtime = self._current_runtime()
        principal = choose_principal(runtime, self._principal)
        id = text_of(event.get("session_id"))
        return open_session(runtime, principal, id=id, user=self._user, tenant=self._tenant)

    def _current_runtime(self) -> Runtime:
        """Return the runtime as a new process would find it, whatever the daemon's age."""
        try:
            if self._runtime is not None:
                self._runtime.store.database.check_present(at_once=True)
        except StoreError:
            self.close()  # records would go to a file that nobody can read
        stamp = file_stamp(self._policy)
        if self._runtime is not None and stamp != self._policy_stamp:
            self._runtime.current_policy()  # waits for a save to end
            stamp = file_stamp(self._policy)
            try:
                self._runtime.loader.reload()
            except PolicyError:
                if self.bridge.calls():
                    raise
                self.close()  # a new runtime can take a new `name`
        if self._runtime is None:
            self._runtime = open_runtime(self._policy, self._store or None)
        self._policy_stamp = stamp
        return self._runtime


def _response(answer: Json) -> Response:
    said = member(answer, "hookSpecificOutput")
    text = json.dumps(answer) + "\n"
    if said.get("permissionDecision") == "deny":
        # The exit code holds even if something else prints to the hook's stdout.
        return Response(client.BLOCK, text, said["permissionDecisionReason"] + "\n")
    return Response(0, text)


def _watch(pid: str) -> Callable[[], bool]:
    """Return a test of whether a report may still come. Another PID namespace gets a timer."""
    if pid.isdecimal() and _exists(int(pid)):
        return lambda: _exists(int(pid))
    until = time.monotonic() + _UNWATCHED_SECONDS
    return lambda: time.monotonic() < until


def _exists(pid: int) -> bool:
    try:
        os.getpgid(pid)
    except (OSError, OverflowError):
        return False
    return True


def file_stamp(path: str) -> tuple[int, ...] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns, status.st_size
