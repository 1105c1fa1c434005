"""Tool definitions that leave a model to guess, or let it send anything."""

from __future__ import annotations

from collections.abc import Iterator

from gateway.base.text import word_set
from gateway.mcp.upstream.catalog import DEFINITIONS
from gateway.policy.compiled import Policy, ToolPolicy
from gateway.policy.document import Place
from gateway.tooling.shape import NUMBERS, Shape
from gateway.workbench.init_effects import words_of

_VAGUE = word_set(
    "action api call data do exec execute fn func function get go handle handler helper info it "
    "item main manage misc my op perform process request run set stuff task thing tool update util "
    "work"
)
_BOUNDED_BY = {
    "string": ("maxLength", "pattern", "format"),
    "array": ("maxItems",),
    **dict.fromkeys(NUMBERS, ("maximum", "exclusiveMaximum")),
}
_MOST_NAMED = 8


def weak_definitions(policy: Policy) -> Iterator[tuple[Place, str, str]]:
    for name, tool in policy.tools.items():
        built_in = str(getattr(tool.tool.handler, "__module__", "")).startswith("gateway.builtin")
        if built_in or name in DEFINITIONS:
            continue
        place = ("tools", name)
        if all(
            word in _VAGUE or word.isdigit() or len(word) == 1 for word in words_of(name) or [name]
        ):
            yield place, f"`{name}` is a vague name.", "Say what it does to what, as in get_order."
        if not tool.tool.description.strip():
            fix = "A model chooses tools by their descriptions. Add a docstring."
            yield place, f"`{name}` has no description.", fix
        fields = list(_fields(Shape.of(tool.offered_schema), "", set()))
        if untyped := [path for path, shape in fields if shape.types is None]:
            yield place, f"`{name}` gives no type for {_named(untyped)}.", "Annotate each."
        if unbounded := [p for p, shape in fields if _unbounded(shape) and not _is_ruled(tool, p)]:
            fix = "Add maxLength, maximum or maxItems, to the tool or under `schema`."
            yield place, f"`{name}` sets no bound on {_named(unbounded)}.", fix


def _fields(shape: Shape, above: str, seen: set[int]) -> Iterator[tuple[str, Shape]]:
    if id(shape) in seen:  # a recursive schema
        return
    seen.add(id(shape))
    for name, field in shape.fields.items():
        yield above + name, field
        yield from _fields(field, f"{above}{name}.", seen)
        yield from _fields(field.items, f"{above}{name}[].", seen)


def _unbounded(shape: Shape) -> bool:
    return shape.choices is None and any(
        not any(True for keyword in _BOUNDED_BY[kind] for _ in shape.keyword(keyword))
        for kind in _BOUNDED_BY.keys() & (shape.types or ())
    )


def _is_ruled(tool: ToolPolicy, path: str) -> bool:
    """Whether a rule or a budget reads the field. That is the usual way to bound a value."""
    read = tool.reads.get("args", frozenset())
    return read is None or path.partition(".")[0].removesuffix("[]") in read


def _named(paths: list[str]) -> str:
    more = f" and {len(paths) - _MOST_NAMED} more" if len(paths) > _MOST_NAMED else ""
    return ", ".join(f"`{path}`" for path in paths[:_MOST_NAMED]) + more
