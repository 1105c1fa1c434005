"""Large values, and a tool that takes one or returns one.

Their text is that of Python's own help: prose and code, with the colons, equals signs and words
such as "pass" and "token" that make a search for secrets look twice.
"""

import functools
import json
import random
from pydoc_data.topics import topics

from benchmarks.subjects import job

_PROSE = "\n".join(topics.values())


@functools.cache
def payload(shape, size):
    """A value of about this many bytes as JSON."""
    chance = random.Random(size)

    def passage(length):
        start = chance.randrange(len(_PROSE) - length)
        return _PROSE[start : start + length]

    if shape == "text":
        return "".join(passage(min(size, 5000)) for _ in range(max(1, size // 5000)))
    records, used = [], 0
    while used < size:
        record = {"id": chance.getrandbits(40), "title": passage(chance.randint(5, 40))}
        record["lines"] = [
            {"sku": f"{chance.getrandbits(32):x}", "price": chance.randint(1, 99999) / 100}
            for _ in range(chance.randint(1, 4 if size > 1000 else 1))
        ]
        if size > 1000:
            record["tags"] = passage(30).split()
            record["note"] = passage(chance.randint(20, 200)) if chance.random() < 0.3 else None
            record["paid"] = chance.random() < 0.8
        records.append(record)
        used += len(json.dumps(record, ensure_ascii=False, separators=(",", ":")).encode())
    return records


def tool(shape, way, size):
    """`document`, with a rule on its `pages`. A result is made beforehand, as an argument is."""
    value = payload(shape, size) if way == "result" else None

    def document(name: str, pages: int, body: str | list[dict] | None = None):
        return value if body is None else len(body)

    return document


def calls(work, shape, way, size):
    """Times `work(args)`, which calls that tool."""
    value = payload(shape, size)
    body, wanted = ({"body": value}, len(value)) if way == "argument" else ({}, value)
    while True:
        args = {"name": job.arguments()["order_id"], "pages": 1, **body}
        seconds, result = job.timed(work, args)
        job.expect(result, wanted)
        del result  # or freeing it would be timed with the next
        yield seconds
