"""The syntax tree of an expression.

The CEL library hands its tree over only as a serialized `cel.expr.ParsedExpr`. Reading those few
fields here saves a dependency on protobuf and on generated code.
"""

from __future__ import annotations

import struct
from typing import Any

# Field numbers in cel/expr/syntax.proto.
CONSTANT, NAME, SELECT, CALL, LIST, MAP, LOOP = range(3, 10)
_ID = 2
_CONSTANT_TYPES = dict(
    enumerate(("null", "boolean", "integer", "integer", "number", "string", "bytes"), 1)
)


class _Fixed(bytes):
    """A 64-bit field."""


class Message:
    """A protobuf message, decoded one level at a time."""

    def __init__(self, data: bytes = b"") -> None:
        self.fields: dict[int, list[Any]] = {}
        position = 0
        while position < len(data):
            key, position = _read_varint(data, position)
            value: int | bytes
            if key & 7 == 1:
                value, position = _Fixed(data[position : position + 8]), position + 8
            else:
                number, position = _read_varint(data, position)
                value = number
                if key & 7 == 2:
                    value, position = data[position : position + number], position + number
            self.fields.setdefault(key >> 3, []).append(value)

    @classmethod
    def of(cls, fields: dict[int, list[Any]]) -> Message:
        message = cls()
        message.fields = fields
        return message

    def children(self, number: int) -> list[Message]:
        values = self.fields.get(number, [])
        values[:] = [value if isinstance(value, Message) else Message(value) for value in values]
        return values

    def child(self, number: int) -> Message:
        return self.children(number)[0]

    def text(self, number: int) -> str:
        return str(self.fields.get(number, [b""])[0].decode())

    def encode(self) -> bytes:
        encoded = bytearray()
        for number, values in self.fields.items():
            for value in values:
                if isinstance(value, int):
                    encoded += _varint(number << 3) + _varint(value)
                elif isinstance(value, _Fixed):
                    encoded += _varint(number << 3 | 1) + value
                else:
                    body = value.encode() if isinstance(value, Message) else value
                    encoded += _varint(number << 3 | 2) + _varint(len(body)) + body
        return bytes(encoded)


def root_of(parsed: Message) -> Message:
    """The expression inside the `Any` that wraps a `ParsedExpr`."""
    return parsed.child(2).child(2)


def kind_of(node: Message) -> int:
    return next(number for number in node.fields if number != _ID)


def constant_of(node: Message) -> tuple[str, Any] | None:
    """The type and value of a literal."""
    if kind_of(node) != CONSTANT:
        return None
    ((number, (value,)),) = node.child(CONSTANT).fields.items()
    match _CONSTANT_TYPES[number]:
        case "null":
            value = None
        case "boolean":
            value = bool(value)
        case "integer" if number == 3 and value >= 2**63:
            value -= 2**64
        case "number":
            (value,) = struct.unpack("<d", value)
        case "string":
            value = value.decode()
    return _CONSTANT_TYPES[number], value


def path_of(node: Message) -> str | None:
    """`args.a.b`, if that is all the node is."""
    if kind_of(node) == NAME:
        return node.child(NAME).text(1)
    if kind_of(node) == SELECT and (base := path_of(node.child(SELECT).child(1))):
        return f"{base}.{node.child(SELECT).text(2)}"
    return None


def literal(value: bool | None) -> Message:
    constant = Message.of({1: [0]} if value is None else {2: [int(value)]})
    return Message.of({CONSTANT: [constant]})


def call(function: str, *arguments: Message) -> Message:
    return Message.of({CALL: [Message.of({2: [function.encode()], 3: list(arguments)})]})


def wrap(node: Message, function: str, *others: Message) -> None:
    """Replace the node by `function(node, *others)`."""
    node.fields = call(function, Message.of(node.fields), *others).fields


def _read_varint(data: bytes, position: int) -> tuple[int, int]:
    value = shift = 0
    while True:
        byte = data[position]
        position += 1
        value |= (byte & 127) << shift
        shift += 7
        if byte < 128:
            return value, position


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 127:
        encoded.append(value & 127 | 128)
        value >>= 7
    return bytes([*encoded, value])
