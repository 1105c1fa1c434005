import contextlib
import logging

from tenuo import Pattern, Range, SigningKey, Warrant, Wildcard, enforce_tool_call
from tenuo.identity import HolderIdentity
from tenuo.receipts import FileReceiptSink
from tenuo.runtime import Runtime

from benchmarks.subjects import job

logging.disable()


class Guard:
    def __init__(self, folder, *, fsync=False, **document):
        issuer, self.holder = SigningKey.generate(), HolderIdentity.generate()
        builder = Warrant.mint_builder().capability(
            "refund",
            order_id=Pattern("*"),
            amount=Range.max_value(100),
            email=Pattern("*@example.com"),
        )
        builder = builder.capability(
            "document", name=Pattern("*"), pages=Range.max_value(10), **document
        )
        for number in range(19):
            builder = builder.capability(f"tool_{number}", n=Range.max_value(10))
        self.roots = [issuer.public_key]
        self.warrant = builder.holder(self.holder.public_key).ttl(3600).mint(issuer)
        self._runtime = Runtime(self.holder, trusted_roots=self.roots, receipts="collect")
        self.bound = self._runtime.session_from_wire(self.warrant).bound
        self._sink = FileReceiptSink(folder / "receipts.jsonl", fsync=fsync)

    @contextlib.contextmanager
    def recording(self):
        with self._runtime.bind():
            yield
        receipts = self._runtime.drain_receipts()
        for receipt in receipts:
            self._sink.handle(receipt)
        self._runtime.acknowledge_receipts(len(receipts))
        self.recorded = bool(receipts)

    def allows(self, name, args):
        with self.recording():
            allowed = enforce_tool_call(name, args, self.bound).allowed
        return allowed and self.recorded

    def caller(self, function):
        return lambda args: function(**args) if self.allows(function.__name__, args) else None


def read(folder):
    return job.refunds(Guard(folder).caller(job.refund))


def write(folder):
    return job.refunds(Guard(folder, fsync=True).caller(job.refund))


def sessions(folder):
    """Each session has a file of receipts to itself."""
    folders = [folder / str(number) for number in range(job.SESSIONS)]
    for one in folders:
        one.mkdir()
    return job.at_once([Guard(one, fsync=True).caller(job.refund) for one in folders])


def async_read(folder, calls=1):
    guard = Guard(folder)

    async def call(args):
        return await job.async_refund(**args) if guard.allows("refund", args) else None

    return job.awaited(call, calls)


def sized(folder, **payload):
    from benchmarks.subjects import payloads

    guard = Guard(folder, **({"body": Wildcard()} if payload["way"] == "argument" else {}))
    return payloads.calls(guard.caller(payloads.tool(**payload)), **payload)
