#!/usr/bin/env python3
"""Verifies a tool-gateway audit log: an export, or a store. README.md beside it gives the rules.

Needs only the `cryptography` package. Exits with 0 if the log is intact, 1 if not, 2 if unreadable.
"""

import argparse
import hashlib
import json
import sqlite3
import sys
from pathlib import Path

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

START = (0, "0" * 64)


class Tampered(Exception):
    pass


def require(condition, otherwise):
    if not condition:
        raise Tampered(otherwise)


def read_export(path):
    """Returns the signed statements, and the records as (stated hash, body)."""

    def lines():
        with open(path, "rb") as file:
            yield from filter(None, (x.removeprefix(b"\xef\xbb\xbf").rstrip(b"\r\n") for x in file))

    def is_record(line):
        return line[:9] + line[73:84] + line[-1:] == b'{"hash":"","record":}'

    signed = [json.loads(line) for line in lines() if not is_record(line)]
    return signed, ((line[9:73], line[84:-1]) for line in lines() if is_record(line))


def read_store(path):
    signed, beside = [], Path(f"{path}.checkpoints")
    for line in beside.read_bytes().split(b"\n") if beside.exists() else ():
        try:
            signed.append(json.loads(line))
        except ValueError:
            continue  # cut short by a crash
    store = sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)
    store.text_factory = bytes
    store.execute("BEGIN")
    boundary = store.execute("SELECT value FROM meta WHERE name = 'boundary'").fetchall()
    signed += [json.loads(text) for (text,) in boundary]
    sql = "SELECT CAST(hash AS BLOB), CAST(body AS BLOB) FROM records ORDER BY position"
    return signed, store.execute(sql)


def read_kept(path):
    data = Path(path).read_bytes()
    text, found = data.decode(json.detect_encoding(data)).strip(), []
    while text or not found:
        checkpoint, end = json.JSONDecoder().raw_decode(text)
        found.append(checkpoint)
        text = text[end:].lstrip()
    return found


def check_signature(statement, key):
    what = f"The {statement['kind']} of {statement['time']}"
    require(statement["v"] == 1, f"{what} is not of format version 1.")
    require(statement["key"] == key, f"{what} was signed with another key.")
    unsigned = {name: value for name, value in statement.items() if name != "signature"}
    data = json.dumps(unsigned, sort_keys=True, separators=(",", ":")).encode()
    try:
        public = Ed25519PublicKey.from_public_bytes(bytes.fromhex(key))
        public.verify(bytes.fromhex(statement["signature"]), data)
    except InvalidSignature:
        raise Tampered(f"{what} was altered: its signature does not match.") from None


def verify(signed, records, kept, key):
    """Returns how many records there are, are unsigned and were pruned, and the key."""
    has_one = kept or any(one["kind"] == "checkpoint" for one in signed)
    require(has_one, "The log has no checkpoint, so its end may have been removed.")
    key = key or (kept + signed)[0]["key"]
    claims = {}  # the hashes that were signed for each chain and number
    for statement in kept + signed:
        check_signature(statement, key)
        for chain, head in statement["heads"].items():
            claims.setdefault((chain, head["seq"]), set()).add(head["hash"])
    boundary = next((one["heads"] for one in signed if one["kind"] == "boundary"), {})
    heads = {chain: (head["seq"], head["hash"]) for chain, head in boundary.items()}
    covered, count = {}, 0

    def hold_to_claims(chain):
        seq, digest = heads[chain]
        if (chain, seq) in claims:
            where = f"Records {min(covered.get(chain, 0) + 1, seq)} to {seq} of chain {chain}"
            require(claims[chain, seq] == {digest}, f"{where} differ from a checkpoint.")
            covered[chain] = seq

    for chain in heads:
        hold_to_claims(chain)
    for count, (stated, body) in enumerate(records, 1):
        digest = hashlib.sha256(body).hexdigest()
        require(digest.encode() == stated, f"Record {count} of those present was altered.")
        record = json.loads(body)
        chain = record["chain"]
        seq, previous = heads.get(chain, START)
        where = f"Record {seq + 1} of chain {chain}"
        require(record["v"] == 1, f"{where} is not of format version 1.")
        require(record["seq"] == seq + 1, f"{where} is missing or out of order.")
        require(record["prev"] == previous, f"{where} does not follow the record before it.")
        heads[chain] = (seq + 1, digest)
        hold_to_claims(chain)
    for chain, seq in claims:
        last = heads.get(chain, START)[0]
        require(seq <= last, f"Records {last + 1} to {seq} of chain {chain} are missing.")
    uncovered = sum(seq - covered.get(chain, 0) for chain, (seq, _) in heads.items())
    return count, uncovered, sum(head["seq"] for head in boundary.values()), key


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path, help="an export, or a store")
    parser.add_argument("--checkpoint", action="append", default=[], help="one kept elsewhere")
    parser.add_argument("--key", type=str.lower, help="the public key that must have signed it")
    options = parser.parse_args(arguments)
    try:
        kept = [one for path in options.checkpoint for one in read_kept(path)]
        require(options.log.is_file(), f"{options.log} is not a file.")
        with options.log.open("rb") as file:
            read = read_store if file.read(16) == b"SQLite format 3\0" else read_export
    except ValueError:
        parser.error("--checkpoint must name the output of `gateway audit checkpoint`.")
    except (OSError, Tampered) as error:
        parser.error(str(error))
    try:
        count, uncovered, pruned, key = verify(*read(options.log.resolve()), kept, options.key)
    except Tampered as fault:
        print("FAILED.", str(fault).encode("unicode_escape").decode())
        return 1
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        print(f"FAILED. Something in it is neither a record nor a checkpoint: {error!a:.200}")
        return 1
    except (OSError, sqlite3.Error) as error:
        parser.error(f"{options.log} can't be read: {error}")
    print(f"OK. {count} records are intact, of which {uncovered} are newer than any checkpoint.")
    if pruned:
        print(f"{pruned} older records were pruned. No checkpoint can vouch for what they held.")
    print(f"Key {key}", "" if kept or options.key else "(only the log vouches for it)")
    return 0


if __name__ == "__main__":
    sys.exit(main())
