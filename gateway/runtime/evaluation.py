"""Applying the policy to one call: parsing, binding, validating and the rules.

This may take long and may call the host's functions, so it happens outside any transaction.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from gateway.base.jsonvalue import canonical, dump, ordered
from gateway.base.masking import Masker
from gateway.base.running import NO_PATHS
from gateway.core.identity import Identity
from gateway.core.refusals import Code, Refusal
from gateway.core.types import Earlier, PolicyResult, StoredCall, StoredRequest
from gateway.policy import credentials, evaluate
from gateway.policy.arguments import Frozen
from gateway.policy.compiled import Policy, ToolPolicy
from gateway.policy.evaluate import Charge, PolicyRefusal
from gateway.policy.expressions import recalls
from gateway.runtime.memory import SessionMemory
from gateway.runtime.messages import ReplayKey
from gateway.store import Store

if TYPE_CHECKING:
    from gateway.runtime.loading import LoadedPolicy


class Evaluation:
    """A call's tool and arguments, as one session makes it, and what the policy last said."""

    __slots__ = (
        "_digest",
        "_store",
        "bound",
        "charges",
        "credentials",
        "frozen",
        "identity",
        "loaded",
        "masker",
        "memory",
        "name",
        "paths",
        "policy",
        "raw",
        "result",
        "sent",
        "stated",
        "tool",
    )
    loaded: LoadedPolicy
    policy: Policy
    masker: Masker  # knows the policy's secrets and `credentials`; all text that leaves needs it
    memory: SessionMemory
    result: PolicyResult
    charges: Sequence[Charge]

    def __init__(self, store: Store, identity: Identity, name: Any, raw: Any) -> None:
        self._store, self.identity, self.name, self.raw = store, identity, name, raw
        self.sent: dict[str, Any] | None = None  # `raw`, once it has been parsed
        self.stated: dict[str, Any] | None = None  # what was sent, if `raw` adds defaults to that
        self.tool: ToolPolicy | None = None
        self.frozen: Frozen | None = None
        self.bound: dict[str, Any] = {}
        self.credentials: frozenset[str] = frozenset()  # those in the bound arguments
        self.paths = NO_PATHS
        self._digest = ""

    def evaluate_policy(self, loaded: LoadedPolicy, running: Sequence[StoredCall] = ()) -> None:
        """Set `result`. Rules count each of the session's `running` calls as ending `unknown`.

        It may be called again. The arguments are then frozen anew only under a new policy.
        """
        self.use_policy(loaded, running)
        policy, who, memory, traits = self.policy, self.identity, self.memory, None
        try:
            if self.sent is None:
                self.sent = evaluate.parse_arguments(policy, self.raw)
            tool = evaluate.find_tool(policy, who, self.name)
            traits = loaded.traits[tool.name]
            if self.frozen is None or tool is not self.tool or (tool.recalls and tool.bind):
                self.tool, self.frozen, self._digest = tool, None, ""
                self.masker = self._masker_for(tool)
                self.frozen = self._freeze(tool, self.sent)
            if tool.grants and tool.grants.templates:
                self.paths = evaluate.session_paths(policy, who, tool.grants.templates)
                # An approval or a grant is for these paths, and not for the policy's pattern.
                whole = canonical([traits.confinement, *map(list, self.paths)])
                traits = traits._replace(confinement=self._store.keys.digest(whole))
            args, limit = self.frozen.json, policy.file.limits.calls
            asks, allowed_by, self.charges = evaluate.apply_rules(policy, who, memory, tool, args)
            if self.credentials:
                asks = {rule: self.masker.for_model(reason) for rule, reason in asks.items()}
            self.result = PolicyResult(traits, args, None, asks, allowed_by, limit)
        except PolicyRefusal as error:
            self.result = PolicyResult(traits, refusal=self._masked(error.refusal))

    def evaluate_replay(self, loaded: LoadedPolicy, earlier: Earlier, *, is_resumed: bool) -> None:
        """Set `result` to whether this session may see the stored result of an earlier call.

        In the session that made the call, the call itself may have changed what the rules remember.
        So rules that read the session's memory are left out there, and for whoever resumes a call.
        """
        if is_resumed:  # it comes with an id, and no arguments of its own
            self.use_policy(loaded, ())
            self.result = PolicyResult(None)
        elif loaded is not self.loaded:
            self.evaluate_policy(loaded)
        if earlier.result is None:
            return
        policy, who, value = self.policy, self.identity, earlier.result.value
        args = self.args_of(earlier)
        skips_memory = is_resumed or earlier.call.root == who.root
        refusal = self.result.refusal if args is None else None
        try:
            tool = evaluate.find_tool(policy, who, earlier.call.tool)
            if args is not None:
                self._hide(tool, credentials.bound_credentials(tool, who, args))
                evaluate.check_stored(policy, who, self.memory, tool, args, value, skips_memory)
        except PolicyRefusal as error:
            refusal = self._masked(error.refusal)
        self.result = self.result._replace(refusal=refusal)

    def for_request(
        self,
        loaded: LoadedPolicy,
        request: StoredRequest,
        maker: Identity,
        running: Sequence[StoredCall],
    ) -> Evaluation:
        """Evaluate the call as its request has it. That may take a new Evaluation.

        A call that has a request always runs as the session that made it, on that session's
        budgets, and with the arguments that the approver saw or typed.
        """
        details, edit = request.details, request.edit
        call = self
        if edit is not None or maker is not self.identity or not self._is_shown_by(request):
            sent = details["sent"] if edit is None else edit
            call = Evaluation(self._store, maker, details["tool"], sent)
        call.evaluate_policy(loaded, running)
        if edit is None and call.frozen and not call._is_shown_by(request):
            sent, shown = details["sent"], details["args"]
            args = _with_defaults(sent, shown, call.frozen.json, details["bound"])
            call = Evaluation(self._store, maker, details["tool"], args)
            call.stated = sent
            call.evaluate_policy(loaded, running)
        return call

    def args_of(self, earlier: Earlier) -> dict[str, Any] | None:
        """Return the arguments that an earlier submission of this call ran with, if known."""
        if earlier.args is None and self.frozen:
            return self.frozen.json
        return earlier.args

    @property
    def tool_name(self) -> str:
        return self.tool.name if self.tool else evaluate.printable(self.name)

    @property
    def as_sent(self) -> dict[str, Any] | str:
        """The arguments or, if they could not be parsed, the start of their text."""
        return evaluate.printable(self.raw, 12_000) if self.sent is None else self.sent

    def digest(self) -> str:
        """Return a digest that is equal for identical calls by one principal under one policy."""
        if not self._digest:
            args = self.frozen.json if self.frozen else self.as_sent
            if self.frozen and self.tool and self.tool.arguments.generated:
                stated = self.sent if self.stated is None else self.stated
                args = self.tool.arguments.chosen(args, (stated or {}) | self.bound)
            if self.identity.user is not None and isinstance(args, dict):
                args = self._without_credentials(args)
            whole = dump((self.policy.name, self.identity.principal, self.tool_name, ordered(args)))
            self._digest = self._store.keys.digest(whole)
        return self._digest

    def use_digest(self, digest: str) -> None:
        """Take the digest from elsewhere, for a logged call whose arguments are masked."""
        self._digest = digest

    def digests_of_key(self, key: ReplayKey) -> tuple[str, ...]:
        """Return the names under which the store keeps this replay key, if the call may use it."""
        refusal, who, tool = self.result.refusal, self.identity, self.tool
        if refusal and refusal.code is Code.MISSING_SCOPE:
            return ()
        if key.digest or key.scope is None:
            return (key.digest,) if key.digest else ()
        # It covers what was sent and bound, since what that freezes to may change with the policy.
        names = [self.policy.name, who.principal, key.scope, key.call_id, self.tool_name]
        tenant, digest = [] if who.tenant is None else [who.tenant], self._store.keys.digest
        keys = [digest(canonical([*names, self.as_sent, self.bound, *tenant]))]
        if tool and tool.recalls and any(map(recalls, tool.bind.values())):
            # A value that is bound to a fact may have changed by the time of a retry, even through
            # the call itself. So within its own session, the call is also known without it.
            keys.append(digest(canonical([*names, self.as_sent, who.root])))
        if (bound := self._without_credentials(self.bound)) != self.bound:
            person = who.root if who.user is None else [who.tenant, who.user]
            keys.append(digest(canonical([*names, self.as_sent, bound, person, "renewed"])))
        return tuple(keys)

    def joining_key(self) -> str:
        """Return a digest that two calls share only if neither can learn or do more by joining."""
        who = self.identity
        is_named = who.user is not None or who.tenant is not None
        names = [who.tenant, who.user, self.bound] if is_named else []
        whole = [self.digest(), dict(who.context), sorted(who.scopes), *names]
        return self._store.keys.digest(canonical(whole))

    def use_policy(self, loaded: LoadedPolicy, running: Sequence[StoredCall]) -> None:
        self.loaded, self.policy, self.charges = loaded, loaded.policy, ()
        self.memory = SessionMemory(self._store, self.policy.name, self.identity.root, running)
        self.masker, self.paths = self._masker_for(self.tool or self.policy), NO_PATHS

    def _freeze(self, tool: ToolPolicy, sent: dict[str, Any]) -> Frozen:
        if not tool.bind:
            self.bound = {}
            return evaluate.freeze(tool, sent, self.bound)
        who = self.identity
        try:
            self.bound = evaluate.bind(self.policy, who, self.memory, tool)
        except PolicyRefusal:
            self._hide(tool, credentials.source_credentials(tool, who))
            raise
        self._hide(tool, credentials.bound_credentials(tool, who, self.bound))
        frozen = evaluate.freeze(tool, sent, self.bound)
        # Validation may give a value another form, as when it parses JSON text or a URL.
        if any(frozen.json.get(name) != value for name, value in self.bound.items()):
            self._hide(tool, credentials.bound_credentials(tool, who, frozen.json))
        return frozen

    def _without_credentials(self, args: dict[str, Any]) -> dict[str, Any]:
        """Mask the bound credentials. A side effect is the same one when its key is renewed."""
        if not self.credentials or self.tool is None or self.tool.effect == "read":
            return args
        bound = self.bound.keys() & args.keys()
        return args | {name: self.masker.for_model(args[name]) for name in bound}

    def _hide(self, tool: ToolPolicy, found: set[str]) -> None:
        if not found <= self.credentials:
            self.credentials |= found
            self.masker = self._masker_for(tool)

    def _masker_for(self, owner: ToolPolicy | Policy) -> Masker:
        return owner.masker.with_secrets(self.credentials) if self.credentials else owner.masker

    def _masked(self, refusal: Refusal) -> Refusal:
        """Mask a refusal where it is made, because `check` and the adapters pass it on."""
        fields = {name: self.masker.for_model(value) for name, value in refusal.fields.items()}
        return refusal._replace(fields=fields)

    def _is_shown_by(self, request: StoredRequest) -> bool:
        shown = request.details["args"]
        return self.frozen is not None and canonical(shown) == canonical(self.frozen.json)


def _with_defaults(sent: Any, shown: Any, fresh: Any, bound: Collection[str] = ()) -> Any:
    """Add to what was sent the shown value of each default that varies, such as the time."""
    if all(isinstance(form, list) for form in (sent, shown, fresh)):
        same_length = len(sent) == len(shown) == len(fresh)
        return list(map(_with_defaults, sent, shown, fresh)) if same_length else sent
    if not all(isinstance(form, dict) for form in (sent, shown, fresh)):
        return sent
    varying = {k: v for k, v in shown.items() if k not in bound and v != fresh.get(k)}
    return varying | {k: _with_defaults(v, shown.get(k), fresh.get(k)) for k, v in sent.items()}
