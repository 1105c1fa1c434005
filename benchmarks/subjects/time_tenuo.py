import logging

import job
from tenuo import Pattern, Range, SigningKey, Warrant, enforce_tool_call
from tenuo.identity import HolderIdentity
from tenuo.receipts import FileReceiptSink
from tenuo.runtime import Runtime

logging.disable()


def call(fsync):
    def prepare(folder):
        issuer, holder = SigningKey.generate(), HolderIdentity.generate()
        builder = Warrant.mint_builder().capability(
            "refund",
            order_id=Pattern("*"),
            amount=Range.max_value(100),
            email=Pattern("*@example.com"),
        )
        for number in range(19):
            builder = builder.capability(f"tool_{number}", n=Range.max_value(10))
        warrant = builder.holder(holder.public_key).ttl(3600).mint(issuer)
        runtime = Runtime(holder, trusted_roots=[issuer.public_key], receipts="collect")
        session = runtime.session_from_wire(warrant)
        sink = FileReceiptSink(folder / "receipts.jsonl", fsync=fsync)

        def work(args):
            with runtime.bind():
                allowed = enforce_tool_call("refund", args, session.bound).allowed
            receipts = runtime.drain_receipts()
            for receipt in receipts:
                sink.handle(receipt)
            runtime.acknowledge_receipts(len(receipts))
            return allowed and receipts and job.refund(**args)

        return work

    return prepare


job.serve({"read": call(fsync=False), "write": call(fsync=True)})
