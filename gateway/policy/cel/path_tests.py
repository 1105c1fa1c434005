"""What a condition asks of `args.path`, as data that a worker can apply to other paths."""

from __future__ import annotations

from gateway.policy.cel import tree
from gateway.policy.cel.analysis import HOST
from gateway.policy.cel.tree import Message
from gateway.policy.library.paths import PathTest

_CONNECTIVES = {"!_": "not", "_&&_": "all", "_||_": "any"}


def path_test(node: Message) -> PathTest | None:
    """Its `named` and `inside` tests against literals. The other operands are left out."""
    if tree.kind_of(node) != tree.CALL:
        return None
    call = node.child(tree.CALL)
    name, operands = call.text(2), call.children(3)
    if name in _CONNECTIVES:
        parts = tuple(filter(None, map(path_test, operands)))
        return (_CONNECTIVES[name], parts) if parts else None
    if name not in (f"{HOST}named", f"{HOST}inside") or len(operands) != 2:
        return None
    subject, against = operands
    listed = tree.kind_of(against) == tree.LIST
    members = against.child(tree.LIST).children(1) if listed else [against]
    texts = tuple(c[1] for c in map(tree.constant_of, members) if c and c[0] == "string")
    if tree.path_of(subject) != "args.path" or len(texts) < len(members):
        return None
    return name.removeprefix(HOST), texts
