"""Finding the checks in the source, and putting a switch on each."""

import ast
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property

from tests.mutation import named

REFUSING = (
    "pipeline/*.py",
    "approval/*.py",
    "policy/decide.py",
    "policy/arguments.py",
    "policy/afterwards.py",
    "policy/quorum.py",
    "base/jsonvalue.py",
)
_REFUSALS = ("Refusal", "LimitReached")  # these are also handed on, to be raised later
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_MASKS = ("for_model", "for_record", "for_arguments", "for_policy", "text")
_WIDER_MASKS = ("knowing", "knowing_all", "naming")
# Each function that takes locks, and how many arguments come before their names.
_LOCKS = {
    "transaction": 0,
    "exclude": 0,
    "exclude_briefly": 0,
    "write_eventually": 1,
    "write_if": 2,
}


@dataclass
class Check:
    source: "Source"
    node: ast.AST
    without: str | None  # what takes an expression's place. A statement is left out.
    kind: str
    name: str = ""  # stays the same when lines move

    def __str__(self):
        return f"{self.name} (line {self.node.lineno})"


class Source:
    def __init__(self, package, path):
        self.path, self.name = path, path.relative_to(package).as_posix()
        self.text = path.read_text()

    @cached_property
    def tree(self):
        return ast.parse(self.text)

    @cached_property
    def nodes(self):
        return list(ast.walk(self.tree))

    @cached_property
    def _parents(self):
        return {child: node for node in self.nodes for child in ast.iter_child_nodes(node)}

    @cached_property
    def _code(self):
        return {
            node: ast.unparse(node)
            for node in self.nodes
            if isinstance(node, ast.expr | ast.Assign | ast.AugAssign)
            and not isinstance(getattr(node, "ctx", None), ast.Store)
        }

    def around(self, node):
        """Each node that holds this one, from the inside out, with its child on the way."""
        while parent := self._parents.get(node):
            yield parent, node
            node = parent

    def function_of(self, node):
        return next((n for n, _ in self.around(node) if isinstance(n, _FUNCTIONS)), None)

    def matching(self, pattern):
        """The innermost nodes that read like this, where … stands for anything."""
        wanted = re.compile(".*".join(map(re.escape, pattern.split("…"))), re.DOTALL)
        found = [node for node, text in self._code.items() if wanted.fullmatch(text)]
        outer = {parent for node in found for parent, _ in self.around(node)}
        return [node for node in found if node not in outer]


def find(package):
    """Every check, and each entry of the named list that no longer fits the source."""
    sources = {path: Source(package, path) for path in sorted(package.rglob("*.py"))}
    refusing = [sources[path] for glob in REFUSING for path in sorted(package.glob(glob))]
    checkers = {name for source in refusing for name in _checkers(source)}
    found, stale = [], []
    for source in refusing:
        found += _refusals(source, checkers)
        found += _masks(source)
    for source in sources.values():
        if any(word in source.text for word in (*_LOCKS, "held_rows", "counters.hold", "concerns")):
            found += _locks(source)
    for kind, entries in named.CHECKS.items():
        for file, *entry in entries:
            source = sources.get(package / file)
            checks = list(_named(source, kind, *entry)) if source else []
            found += checks
            if not checks:
                stale.append(f"{file}: {entry[0]}")
    distinct = {(check.node, check.without): check for check in found}.values()
    checks = sorted(distinct, key=lambda c: (c.source.name, c.node.lineno, c.node.col_offset))
    _give_names(checks)
    return checks, stale


def install(checks):
    """Rewrite the files, so that each check can be turned off by its place in the list."""
    switcher = _Switcher(checks)
    for source in {check.source for check in checks}:
        tree = switcher.visit(source.tree)
        first = next(n for n, node in enumerate(tree.body) if not _must_come_first(node))
        tree.body.insert(first, ast.parse("from gateway.base import switch as _switch").body[0])
        source.path.write_text(ast.unparse(tree))


class _Switcher(ast.NodeTransformer):
    def __init__(self, checks):
        self._at = defaultdict(list)
        for number, check in enumerate(checks):
            self._at[check.node].append((number, check.without))

    def visit(self, node):
        changed = self.generic_visit(node)
        for number, without in self._at.get(node, ()):
            if without is None:
                changed = ast.If(_expression(f"_switch.is_on({number})"), [changed], [])
            else:
                call = _expression(f"_switch.pick({number}, ..., ({without}))")
                call.args[1], changed = changed, call
        return changed


def _expression(text):
    return ast.parse(text, mode="eval").body


def _must_come_first(node):
    return isinstance(node, ast.Expr) or getattr(node, "module", None) == "__future__"


def _called(node):
    if isinstance(node, ast.Call):
        return getattr(node.func, "attr", None) or getattr(node.func, "id", None)
    return None


def _is_refusal(node):
    if isinstance(node, ast.Raise):
        return node.exc is not None and _called(node.exc) != "NotImplementedError"
    return isinstance(node, ast.Assign | ast.Return) and _called(node.value) in _REFUSALS


def _checkers(source):
    """The functions that refuse, or else return nothing."""
    for node in filter(_is_refusal, source.nodes):
        function = source.function_of(node)
        if function and function.returns and ast.unparse(function.returns) == "None":
            yield function.name


def _refusals(source, checkers):
    for node in source.nodes:
        if _is_refusal(node) or (isinstance(node, ast.Expr) and _called(node.value) in checkers):
            yield from _guarded(source, node, "refusal")


def _guarded(source, statement, kind):
    """The statement, and each of several ways in which its conditions lead to it."""
    yield Check(source, statement, None, kind)
    for parent, child in source.around(statement):
        if isinstance(parent, ast.If):
            for node, without in _clauses(parent.test, child in parent.orelse):
                yield Check(source, node, without, kind)


def _clauses(node, lenient, alone=False):
    """The parts of a condition that can each keep it from being `lenient`, if it has several."""
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        yield from _clauses(node.operand, not lenient, alone)
    elif isinstance(node, ast.BoolOp):
        each_is_enough = isinstance(node.op, ast.And) == lenient
        if alone and not each_is_enough:
            yield node, str(lenient)
        for value in node.values:
            yield from _clauses(value, lenient, each_is_enough)
    elif isinstance(node, ast.Compare) and len(node.ops) == 2 and lenient:
        terms = [node.left, *node.comparators]
        for n, operator in enumerate(node.ops):
            yield node, ast.unparse(ast.Compare(terms[n], [operator], [terms[n + 1]]))
    elif alone:
        yield node, str(lenient)


def _masks(source):
    for node in source.nodes:
        if _called(node) in _MASKS and node.args:
            yield Check(source, node, ast.unparse(node.args[0]), "masking")
        elif _called(node) == "recorded_text":
            yield Check(source, node, ast.unparse(node.args[1]), "masking")
        elif _called(node) in _WIDER_MASKS:
            yield Check(source, node, ast.unparse(node.func.value), "masking")


def _locks(source):
    for node in source.nodes:
        called, names = _called(node), []
        if called == "held_rows":
            yield Check(source, node.func, f"{ast.unparse(node.func.value)}.rows", "lock")
        elif called == "hold" and "counters" in ast.unparse(node.func):
            yield Check(source, node.args[0], "()", "lock")
        elif called in _LOCKS and source.name != "store/database.py":  # its own takes none
            names = node.args[_LOCKS[called] :]
        elif isinstance(node, ast.Tuple) and _lists_concerns(source, node):
            names = node.elts
        for name in names:
            starred = isinstance(name, ast.Starred)
            yield Check(
                source, name.value if starred else name, "()" if starred else "None", "lock"
            )


def _lists_concerns(source, node):
    statement = next(n for n, _ in source.around(node) if isinstance(n, ast.stmt))
    if isinstance(statement, ast.Return):
        return source.function_of(node).name == "_concerns"
    return isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == "concerns"


def _named(source, kind, pattern, without=None):
    if pattern.startswith("def "):
        yield from _verdicts(source, kind, pattern.removeprefix("def "), without)
        return
    for node in source.matching(pattern):
        if without is None:
            holders = (node, *(parent for parent, _ in source.around(node)))
            yield Check(source, next(n for n in holders if isinstance(n, ast.stmt)), None, kind)
        elif isinstance(without, bool):
            for part, value in _clauses(node, without, alone=True):
                yield Check(source, part, value, kind)
        else:
            yield Check(source, node, without, kind)


def _verdicts(source, kind, function, lenient):
    """Each way in which a function returns anything but `lenient`."""
    for node in source.nodes:
        if isinstance(node, ast.Return) and source.function_of(node).name == function:
            if ast.unparse(node) == f"return {lenient}":
                continue
            if lenient is None or isinstance(node.value, ast.Constant):
                yield from _guarded(source, node, kind)
            else:
                for part, value in _clauses(node.value, lenient, alone=True):
                    yield Check(source, part, value, kind)


def _give_names(checks):
    seen = Counter()
    for check in checks:
        function = check.source.function_of(check.node)
        change = "left out" if check.without is None else f"as {check.without[:50]}"
        name = f"{check.source.name} {function.name if function else ''} [{check.kind}]"
        name += f" `{ast.unparse(check.node)[:70]}` {change}"
        seen[name] += 1
        check.name = name if seen[name] == 1 else f"{name} #{seen[name]}"
