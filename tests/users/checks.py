"""The ownership checks, and how to turn each one off in this process."""

import __future__

import ast
import inspect
import pkgutil
import textwrap
from types import CodeType
from typing import Any, NamedTuple

from gateway.core.identity import Owner


class Blind(NamedTuple):
    """Inside a function, every variable, attribute, key and call of this name gives `value`.

    A function can lose only one name at a time, because its new code has no source.
    """

    function: str  # its qualified name inside `gateway`
    name: str
    value: Any = None

    def apply(self, monkeypatch):
        function = pkgutil.resolve_name(f"gateway.{self.function}")
        function = getattr(function, "fget", function)
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
        before = ast.dump(tree)
        tree = ast.fix_missing_locations(_Replace(self.name, self.value).visit(tree))
        assert ast.dump(tree) != before, f"`{self.function}` does not use `{self.name}`."
        module = compile(tree, self.function, "exec", __future__.annotations.compiler_flag)
        (code,) = (one for one in module.co_consts if isinstance(one, CodeType))
        monkeypatch.setattr(function, "__code__", code)


class _Replace(ast.NodeTransformer):
    def __init__(self, name, value):
        self.name, self.value = name, value

    def visit(self, node):
        match node.func if isinstance(node, ast.Call) else node:
            case (
                ast.Name(id=name, ctx=ast.Load())
                | ast.Attribute(attr=name, ctx=ast.Load())
                | ast.Subscript(slice=ast.Constant(value=name), ctx=ast.Load())
            ) if name == self.name:
                return ast.parse(repr(self.value), mode="eval").body
        return self.generic_visit(node)


def _each(function, *names):
    return [[Blind(function, name)] for name in names]


def _grants_ignore(name):
    covers, grants = "core.approval.grant_covers", "store.requests.ApprovalGrants"
    return [Blind(one, name) for one in (covers, f"{grants}.add", f"{grants}.for_call")]


_EVALUATION = "runtime.evaluation.Evaluation"
_JOINABLE = Blind("runtime.snapshot._joinable", "owner")

# Each entry is turned off as a whole. An entry with several parts is one check that is made in
# several places, or checks that back each other up. The random scenes must notice these entries.
IN_RANDOM_SCENES = [
    [Blind("core.identity.Identity.owns", "subject", "anybody")],
    *_each("core.identity.Identity.unknown_scope", "tenant", "user"),
    [Blind("core.identity.subject_of", "context_digest", "")],
    [Blind("core.identity.subject_of", "user")],
    [Blind("core.ownership.find_earlier", "owns", True)],
    [Blind("core.ownership.find_earlier", "is_named_user", True)],
    *_each("core.ownership.why_not_resume", "principal", "tenant"),
    [Blind("core.ownership.why_not_resume", "owns", True)],
    *_each("core.approval.grant_covers", "principal"),
    [Blind("core.approval.grant_covers", "is_theirs", True)],
    # The store looks grants up by owner, and `grant_covers` then checks the owner again.
    _grants_ignore("tenant"),
    _grants_ignore("subject"),
    *_each(f"{_EVALUATION}.digests_of_key", "principal"),
    [Blind(f"{_EVALUATION}.digests_of_key", "tenant", [])],
    *_each(f"{_EVALUATION}.digest", "principal"),
    *_each("runtime.session.RuntimeSession.key_for", "session"),
    # The joining key finds an owner's requests by index, and `_joinable` checks the owner again.
    *(
        [Blind(f"{_EVALUATION}.joining_key", name, []), _JOINABLE]
        for name in ("user", "tenant", "context")
    ),
    *_each("runtime.session._check_same", "principal", "user", "tenant"),
    *_each("approval.manager.Approvals.list", "user", "tenant"),
    # `find_pending` asks `sessions.owns` too, but then loads the session through `_find`.
    [Blind("server.sessions._find", "owns", True)],
    *_each("server.sessions.open_another", "fixed"),
    [Blind("server.calls.find_pending", "is_for_passed_user", False)],
    *_each("server.calls._name", "id"),
    *_each("server.calls._KeyClaim.take", "session"),
]
IN_SCRIPTED_SCENES = [
    *_each("core.identity.Identity.owner", "principal", "tenant", "subject"),
    [
        Blind(f"runtime.breaker.Breakers.{one}", "owner", Owner(None, None, ""))
        for one in ("call_ended", "_affecting")
    ],
    [Blind("core.decide.decide", "_is_owner", True)],
    [_JOINABLE],
    *_each("server.sessions.open_another", "require"),
    [Blind("server.sessions._with_fixed_context", "canonical")],
]
