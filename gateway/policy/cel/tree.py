"""The syntax tree of an expression, as protobuf messages.

The CEL library gives its tree only as a serialized `cel.expr.ParsedExpr`, and ships no Python
classes for that type. This module declares the fields of cel/expr/syntax.proto that the gateway
uses. Protobuf keeps the other fields unchanged.
"""

from __future__ import annotations

from typing import Any, TypeAlias

from google.protobuf import any_pb2, descriptor_pb2, descriptor_pool, message_factory

Node: TypeAlias = Any  # a `cel.expr.Expr`

_PARSED_TYPE = "type.googleapis.com/cel.expr.ParsedExpr"
# For each message, its fields by number. A type in lower case is one of protobuf's own.
_MESSAGES = {
    "ParsedExpr": {2: "Expr expr"},
    "Expr": {
        3: "oneof Constant const_expr",
        4: "oneof Ident ident_expr",
        5: "oneof Select select_expr",
        6: "oneof Call call_expr",
        7: "oneof CreateList list_expr",
        8: "oneof CreateStruct struct_expr",
        9: "oneof Comprehension comprehension_expr",
    },
    "Constant": {
        1: "oneof int32 null_value",
        2: "oneof bool bool_value",
        3: "oneof int64 int64_value",
        4: "oneof uint64 uint64_value",
        5: "oneof double double_value",
        6: "oneof string string_value",
        7: "oneof bytes bytes_value",
    },
    "Ident": {1: "string name"},
    "Select": {1: "Expr operand", 2: "string field", 3: "bool test_only"},
    "Call": {1: "Expr target", 2: "string function", 3: "repeated Expr args"},
    "CreateList": {1: "repeated Expr elements", 2: "repeated int32 optional_indices"},
    "CreateStruct": {1: "string message_name", 2: "repeated Entry entries"},
    "Entry": {3: "Expr map_key", 4: "Expr value", 5: "bool optional_entry"},
    "Comprehension": {
        1: "string iter_var",
        2: "Expr iter_range",
        3: "string accu_var",
        4: "Expr accu_init",
        5: "Expr loop_condition",
        6: "Expr loop_step",
        7: "Expr result",
    },
}
_CONSTANT_TYPES = {
    "null_value": "null",
    "bool_value": "boolean",
    "int64_value": "integer",
    "uint64_value": "integer",
    "double_value": "number",
    "string_value": "string",
    "bytes_value": "bytes",
}


def _message_classes(*names: str) -> list[Any]:
    """Build the classes in a private pool, so that they can't clash with the host's own."""
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="syntax.proto", syntax="proto3")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, declaration in fields.items():
            *label, type_name, name = declaration.split()
            field = message.field.add(name=name, number=number, label=kinds.LABEL_OPTIONAL)
            if type_name in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{type_name}"
            else:
                field.type = kinds.Type.Value(f"TYPE_{type_name.upper()}")
            if label == ["repeated"]:
                field.label = kinds.LABEL_REPEATED
            elif label == ["oneof"]:
                field.oneof_index = 0
        if message.field[0].HasField("oneof_index"):
            message.oneof_decl.add(name="kind")
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return [message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in names]


_ParsedExpr, Expr = _message_classes("ParsedExpr", "Expr")


def decode(serialized: bytes) -> Node:
    """Return the root of a program that the CEL library has serialized."""
    return _ParsedExpr.FromString(any_pb2.Any.FromString(serialized).value).expr


def encode(root: Node) -> bytes:
    """Return a program that the CEL library can deserialize."""
    parsed = _ParsedExpr(expr=root).SerializeToString()
    return any_pb2.Any(type_url=_PARSED_TYPE, value=parsed).SerializeToString()


def constant_of(node: Node) -> tuple[str, Any] | None:
    """Return the JSON type and the value of a literal, or None for any other node."""
    if not node.HasField("const_expr"):
        return None
    field = node.const_expr.WhichOneof("kind")
    value = None if field == "null_value" else getattr(node.const_expr, field)
    return _CONSTANT_TYPES[field], value


def text_of(node: Node) -> str | None:
    """Return the value of a string literal, or None for any other node."""
    return node.const_expr.string_value if node.const_expr.HasField("string_value") else None


def path_of(node: Node) -> str | None:
    """Return a path such as `args.a.b` if the node is only a variable and its fields."""
    if node.HasField("select_expr"):
        base = path_of(node.select_expr.operand)
        return base and f"{base}.{node.select_expr.field}"
    return node.ident_expr.name or None


def operands_of(node: Node) -> list[Node]:
    """Return a call's target, if it has a target, and then its arguments."""
    call = node.call_expr
    return [call.target, *call.args] if call.HasField("target") else list(call.args)


def makes_optional(function: str) -> bool:
    return function in ("_?._", "_[?_]", "first", "last") or function.startswith("optional.")


def holds_optional(node: Node) -> bool:
    """Return whether the node's value is an optional, or a list or a map with one inside."""
    parts: list[Node] = []
    match node.WhichOneof("kind"):
        case "call_expr" if makes_optional(node.call_expr.function):
            return True
        case "call_expr" if node.call_expr.function in ("dyn", "or", "_[_]", "_+_", "_?_:_"):
            parts = operands_of(node)
        case "select_expr" if not node.select_expr.test_only:
            parts = [node.select_expr.operand]
        case "list_expr":
            unwrapped = node.list_expr.optional_indices
            parts = [item for at, item in enumerate(node.list_expr.elements) if at not in unwrapped]
        case "struct_expr":
            parts = [entry.value for entry in node.struct_expr.entries if not entry.optional_entry]
        case "comprehension_expr":
            parts = [node.comprehension_expr.loop_step, node.comprehension_expr.result]
    return any(map(holds_optional, parts))


def boolean(value: bool) -> Node:
    return Expr(const_expr={"bool_value": value})


def call(function: str, *arguments: Node) -> Node:
    return Expr(call_expr={"function": function, "args": arguments})


def wrap(node: Node, function: str, *others: Node) -> None:
    """Replace the node by `function(node, *others)`.

    The node is copied, so later changes to its old children do not reach the tree.
    """
    node.CopyFrom(call(function, node, *others))
