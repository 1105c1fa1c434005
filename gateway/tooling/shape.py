"""What a JSON Schema says about a value's form, with references and unions followed."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any
from urllib.parse import unquote

Types = frozenset[str] | None  # None: any type

NUMBERS = frozenset({"integer", "number"})
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def type_of(value: Any) -> str:
    return _TYPE_NAMES[type(value)]


class Shape:
    """A summary of a schema. Whatever any branch of the schema declares counts as declared.

    A shape guides repairs, messages and the checks on rules. Only the validator says what is valid.
    """

    def __init__(
        self, schemas: Sequence[Any], root: Any = None, cache: dict[object, Shape] | None = None
    ) -> None:
        self._schemas = [schema for schema in schemas if isinstance(schema, dict)]
        self._root = root
        # One object for each set of schemas, or a recursive schema would grow with every call.
        self._cache = {} if cache is None else cache

    @classmethod
    def of(cls, schema: Any) -> Shape:
        return cls([schema], schema)

    @classmethod
    @functools.cache
    def typed(cls, *types: str) -> Shape:
        return cls.of({"type": list(types)} if types else {})

    @cached_property
    def types(self) -> Types:
        return self._either([self._types(schema, ()) for schema in self._schemas])

    @cached_property
    def choices(self) -> list[Any] | None:
        """The only values allowed, where the schema lists them."""
        leaves = [part for part in self._parts if not _only_refers(part)]
        listed = [_listed(part) for part in leaves]
        if not listed or any(values is None for values in listed):
            return None
        return [value for values in listed for value in values or ()]

    @cached_property
    def fields(self) -> dict[str, Shape]:
        found: dict[str, list[Any]] = {}
        for part in self._parts:
            for name, schema in part.get("properties", {}).items():
                found.setdefault(name, []).append(schema)
            for name in part.get("required", ()):
                found.setdefault(name, [])
        return {name: self._cached_shape(schemas) for name, schemas in found.items()}

    @cached_property
    def required(self) -> frozenset[str]:
        return frozenset(name for part in self._parts for name in part.get("required", ()))

    @cached_property
    def invites_others(self) -> bool:
        """Whether the schema says that there may be fields beyond those it names."""
        return any(
            part.get("additionalProperties", False) is not False
            or part.get("unevaluatedProperties", False) is not False
            or part.get("patternProperties")
            for part in self._parts
        )

    @cached_property
    def closed(self) -> bool:
        """Whether a field that the schema does not name is a mistake."""
        objects = [part for part in self._parts if part.get("type") == "object"]
        free_branch = len(objects) > 1 and any(
            not part.get("properties") and not _only_refers(part) for part in objects
        )
        named = any(part.get("properties") for part in self._parts)
        return named and not free_branch and not self.invites_others

    @cached_property
    def others(self) -> Shape:
        """The shape of the fields that the schema does not name."""
        if any(part.get("patternProperties") for part in self._parts):
            return ANY
        return self._gather("additionalProperties")

    @cached_property
    def items(self) -> Shape:
        positional = any(
            "prefixItems" in part or isinstance(part.get("items"), list) for part in self._parts
        )
        return ANY if positional else self._gather("items")

    @cached_property
    def nests(self) -> bool:
        """Whether the schema says anything about values inside this one."""
        inner = ("properties", "items", "additionalProperties")
        return any(isinstance(part.get(key), dict) for part in self._parts for key in inner)

    def field(self, name: str) -> Shape:
        return self.fields.get(name) or self.others

    def tries(self, value: Any, ways: float = 1) -> Iterator[float]:
        """Estimate, for each list and object in a value, how often a validator may visit it."""
        if isinstance(value, dict):
            yield ways
            for name, item in value.items():
                if isinstance(item, dict | list):
                    inner = self.field(name)
                    yield from inner.tries(item, ways * max(len(inner._schemas), 1))
        elif isinstance(value, list):
            yield ways
            for item in value:
                if isinstance(item, dict | list):
                    yield from self.items.tries(item, ways * self._ways_to_items)

    def keyword(self, name: str) -> Iterator[Any]:
        """Yield each value that a branch of the schema gives this keyword."""
        return (part[name] for part in self._parts if name in part)

    def only(self, *types: str) -> bool:
        """Whether a value that is not null is sure to have one of these types."""
        real = None if self.types is None else self.types - {"null"}
        return bool(real and real <= set(types))

    def describe(self) -> str:
        if self.types is None:
            return "any value"
        return " or ".join(sorted(self.types - {"null"}) or ["null"])

    @cached_property
    def _parts(self) -> list[dict[str, Any]]:
        parts: dict[int, dict[str, Any]] = {}
        waiting: list[Any] = list(self._schemas)
        while waiting:
            part = waiting.pop(0)
            if isinstance(part, dict) and id(part) not in parts:
                parts[id(part)] = part
                waiting += self._conjuncts(part)
                waiting += [*part.get("anyOf", ()), *part.get("oneOf", ())]
                waiting += [part.get("then"), part.get("else")]
                waiting += part.get("dependentSchemas", {}).values()
        return list(parts.values())

    @cached_property
    def _ways_to_items(self) -> int:
        """The most item schemas under any one schema. The caller counts the schemas themselves."""
        return max([1, *(len(self._cached_shape([one]).items._schemas) for one in self._schemas)])

    def _gather(self, keyword: str) -> Shape:
        schemas = [schema for schema in self.keyword(keyword) if schema is not False]
        if not schemas or any(schema is True for schema in schemas):
            return ANY
        return self._cached_shape(schemas)

    def _cached_shape(self, schemas: list[Any]) -> Shape:
        key = tuple(map(id, schemas))
        return self._cache.setdefault(key, Shape(schemas, self._root, self._cache))

    def _conjuncts(self, schema: dict[str, Any]) -> list[Any]:
        target = [self.resolve(schema["$ref"])] if isinstance(schema.get("$ref"), str) else []
        return [*target, *schema.get("allOf", ())]

    def resolve(self, reference: str) -> Any:
        if reference != "#" and not reference.startswith("#/"):
            return {}
        target = self._root
        for step in unquote(reference).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            if isinstance(target, list) and key.isdecimal() and int(key) < len(target):
                target = target[int(key)]
            else:
                target = target.get(key, {}) if isinstance(target, dict) else {}
        return target

    def _types(self, schema: Any, above: tuple[int, ...]) -> Types:
        if not isinstance(schema, dict) or id(schema) in above:
            return None
        above = (*above, id(schema))
        limits = [self._types(part, above) for part in self._conjuncts(schema)]
        if stated := schema.get("type"):
            limits.append(frozenset([stated] if isinstance(stated, str) else stated))
        elif values := _listed(schema):
            limits.append(frozenset(map(type_of, values)))
        for union in ("anyOf", "oneOf"):
            limits.append(self._either([self._types(one, above) for one in schema.get(union, ())]))
        return min((limit for limit in limits if limit), key=len, default=None)

    @staticmethod
    def _either(branches: list[Types]) -> Types:
        if not branches or None in branches:
            return None
        return frozenset(name for branch in branches for name in branch or ())


def _only_refers(schema: dict[str, Any]) -> bool:
    return "enum" not in schema and bool({"$ref", "allOf", "anyOf", "oneOf"} & schema.keys())


def _listed(schema: dict[str, Any]) -> list[Any] | None:
    if "const" in schema:
        return [schema["const"]]
    return [None] if schema.get("type") == "null" else schema.get("enum")


ANY = Shape([])
