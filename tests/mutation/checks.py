"""Finds the checks in the source by their structure, and puts a switch on each."""

import ast
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

from tests.mutation import named

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_OTHER_BOUNDARY = {ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt}
_MASKS = {name.rpartition(".")[2] for name in named.MASKS}
_LOCKS = {old.rpartition(".")[2]: new.rpartition(".")[2] for old, new in named.LOCKS.items()}


@dataclass
class Check:
    path: Path
    tree: ast.Module
    node: ast.AST
    without: str | None  # what takes the node's place, or None if the node is left out
    kind: str
    name: str  # stays the same when lines move

    def __str__(self):
        return f"{self.name} (line {self.node.lineno})"


def find(package):
    """Return every check, and the names in named.py that the package does not have."""
    checks, defined, seen = [], set(), Counter()
    for path in sorted(package.rglob("*.py")):
        module = ".".join(path.relative_to(package).with_suffix("").parts).removesuffix(".__init__")
        tree = ast.parse(path.read_text())
        defined.add(module)
        for name, definition in _definitions(tree, module):
            defined.add(name)
            for node, without, kind in _checks_in(definition, name):
                change = "left out" if without is None else f"as {without[:50]}"
                label = f"{name} [{kind}] `{ast.unparse(node)[:70]}` {change}"
                seen[label] += 1
                label += f" #{seen[label]}" if seen[label] > 1 else ""
                checks.append(Check(path, tree, node, without, kind, label))
    listed = [*named.CHECKS, *named.REFUSALS, *named.MASKS, *named.LOCKS, *named.LOCKS.values()]
    return checks, [name for name in listed if name not in defined]


def install(checks):
    """Rewrite the files, so that each check can be turned off by its place in the list."""
    switcher = _Switcher(checks)
    for path, tree in {check.path: check.tree for check in checks}.items():
        switcher.visit(tree)
        first = next(n for n, node in enumerate(tree.body) if not _must_come_first(node))
        tree.body.insert(first, ast.parse("from gateway.base import switch as _switch").body[0])
        path.write_text(ast.unparse(tree))


def _definitions(parent, prefix):
    for node in parent.body:
        if isinstance(node, (ast.ClassDef, *_FUNCTIONS)):
            yield f"{prefix}.{node.name}", node
        if isinstance(node, ast.ClassDef):
            yield from _definitions(node, f"{prefix}.{node.name}")


def _is_inside(name, scopes):
    return any(f"{name}.".startswith(f"{scope}.") for scope in scopes)


def _checks_in(definition, name):
    everything = _is_inside(name, named.CHECKS)
    if isinstance(definition, _FUNCTIONS) and (everything or _is_inside(name, named.REFUSALS)):
        for statement in definition.body:
            for node, parent in _walk(statement, definition):
                yield from _guards(node)
                if everything:
                    yield from _decisions(node, parent)
                    yield from _effects(node, parent, definition)


def _walk(node, parent):
    """Yield each node with its parent. An assertion states a fact, and is not a check."""
    if not isinstance(node, ast.Assert) and node is not getattr(parent, "annotation", None):
        yield node, parent
        for child in ast.iter_child_nodes(node):
            yield from _walk(child, node)


def _guards(node):
    if isinstance(node, ast.Raise):
        yield node, None, "raise"
    elif isinstance(node, ast.Call) and isinstance(method := node.func, ast.Attribute):
        if method.attr in _MASKS and node.args:
            yield node, ast.unparse(node.args[0]), "masking"
        elif method.attr in _LOCKS:
            yield method, f"{ast.unparse(method.value)}.{_LOCKS[method.attr]}", "lock"


def _decisions(node, parent):
    is_test = node is getattr(parent, "test", None) or node in getattr(parent, "ifs", ())
    is_negation = isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not)
    if isinstance(parent, ast.BoolOp) and node in parent.values:
        yield node, str(isinstance(parent.op, ast.And)), "clause"
    elif is_test or is_negation or isinstance(node, ast.Compare):
        yield node, "False", "condition"
        if not isinstance(parent, ast.While):
            yield node, "True", "condition"
    if isinstance(node, ast.Compare) and (other := _OTHER_BOUNDARY.get(type(node.ops[0]))):
        moved = ast.Compare(node.left, [other(), *node.ops[1:]], node.comparators)
        yield node, ast.unparse(moved), "boundary"


def _effects(node, parent, function):
    """Yield each statement that changes something, and each item of a list of writes or locks."""
    is_call = isinstance(node, ast.Expr) and isinstance(node.value, ast.Call | ast.Await)
    is_store = isinstance(node, ast.Assign) and isinstance(
        node.targets[0], ast.Attribute | ast.Subscript
    )
    if (is_call or is_store or isinstance(node, ast.AugAssign)) and function.name != "__init__":
        yield node, None, "statement"
    if isinstance(node, ast.List | ast.Tuple) and isinstance(node.ctx, ast.Load):
        lists_locks = function.name == "lock_keys"
        if isinstance(node, ast.List) or isinstance(parent, ast.AugAssign) or lists_locks:
            for item in node.elts:
                yield item, None, "lock" if lists_locks else "item"


class _Switcher(ast.NodeTransformer):
    def __init__(self, checks):
        self._at = defaultdict(list)
        for number, check in enumerate(checks):
            self._at[check.node].append((number, check.without))

    def visit(self, node):
        changed = self.generic_visit(node)
        # An item that is left out becomes a starred expression, which must be the outermost.
        for number, without in sorted(self._at.get(node, ()), key=lambda pair: pair[1] is None):
            is_on = _expression(f"_switch.is_on({number})")
            if without is not None:
                call = _expression(f"_switch.pick({number}, ..., ({without}))")
                call.args[1], changed = changed, call
            elif isinstance(node, ast.stmt):
                changed = ast.If(is_on, [changed], [])
            else:
                changed = ast.Starred(ast.IfExp(is_on, ast.List([changed]), ast.List([])))
        return changed


def _expression(text):
    return ast.parse(text, mode="eval").body


def _must_come_first(node):
    return isinstance(node, ast.Expr) or getattr(node, "module", None) == "__future__"
