"""The part of the DNS protocol that a resolver needs to look up a name's addresses."""

from __future__ import annotations

import struct
from collections.abc import Iterable
from typing import NamedTuple

from gateway.sandbox.hosts import Address

SERVER_FAILURE, NO_SUCH_NAME = 2, 3
_RECORD_TYPES = {4: 1, 6: 28}  # A and AAAA, by IP version
_HEADER = struct.Struct("!6H")
_RECURSIVE_ANSWER = 0x8180
_THE_QUESTIONS_NAME = 0xC000 | _HEADER.size
_INTERNET = 1
_MAX_RECORDS = 32


class Question(NamedTuple):
    id: int
    name: str
    type: int
    raw: bytes


def parse_question(message: bytes) -> Question:
    """Parse a query. Raises ValueError unless the message is one plain question."""
    try:
        identifier, _, count, *_ = _HEADER.unpack_from(message)
        labels, place = [], _HEADER.size
        while size := message[place]:
            label = message[place + 1 : place + 1 + size]
            if size > 63 or b"." in label or place > 270:
                raise ValueError("not a host name")
            labels.append(label.decode("ascii").lower())
            place += 1 + size
        kind, _ = struct.unpack_from("!HH", message, place + 1)
    except (IndexError, struct.error):
        raise ValueError("cut short") from None
    if count != 1:
        raise ValueError("not one question")
    return Question(identifier, ".".join(labels), kind, message[_HEADER.size : place + 5])


def answer(question: Question, addresses: Iterable[Address] = (), error: int = 0) -> bytes:
    records = [
        struct.pack("!3HIH", _THE_QUESTIONS_NAME, question.type, _INTERNET, 0, len(address.packed))
        + address.packed
        for address in addresses
        if _RECORD_TYPES[address.version] == question.type
    ][:_MAX_RECORDS]
    header = _HEADER.pack(question.id, _RECURSIVE_ANSWER | error, 1, len(records), 0, 0)
    return header + question.raw + b"".join(records)
