"""The life of a call: queue, evaluate, lock, read, decide, commit, run, settle.

It is written once, as coroutines that wait only through a `Caller` (base/caller.py). A blocking
caller runs them on its own thread. An async caller runs them on its event loop, and holds no
thread while it waits. Cancellation never raises in here, so whatever has started gets settled.
"""

from __future__ import annotations

import dataclasses
import time
from functools import partial

from gateway.approval.request import Request
from gateway.approval.stored import as_request
from gateway.base import interrupts
from gateway.base.caller import Caller, Event
from gateway.base.errors import StoreError
from gateway.base.running import Outcome, running_call
from gateway.core.decide import Admit, Ask, Verdict, Wait, decide
from gateway.core.refusals import Code
from gateway.core.types import Result
from gateway.runtime import edits, execution, host, nesting, results, snapshot, spans, writer
from gateway.runtime.messages import Receipt
from gateway.runtime.queue import QueueSlot
from gateway.runtime.submission import Submission
from gateway.store.calls import StateChanged
from gateway.store.database import InDoubt

_POLL_SECONDS = 0.02  # between looks at a call that runs in another process
_STORE_RETRY_SECONDS = 0.5


class Orchestrator:
    _slot: QueueSlot | None = None
    _unsettled: Admit | None = None  # admitted, with no settlement written or queued yet
    _has_waited_for_person = False

    def __init__(self, submission: Submission, caller: Caller, queue_name: str | None) -> None:
        """`queue_name` is the session in whose queue the call takes its turn, if it needs one."""
        self._submission, self._caller, self._queue_name = submission, caller, queue_name
        self._runtime, self._store = submission.runtime, submission.store
        self._give_up = time.monotonic() + submission.options.patience

    async def _run_until_final(self) -> Receipt:
        """After any wait comes a new pass, since the policy and the store may have changed."""
        while True:
            if self._queue_name and self._slot is None:
                await self._wait_for_turn(self._queue_name)
            try:
                await self._evaluate()
                keys = self._submission.lock_keys()
                verdict, receipt = await self._store.transact(self._caller, self._decide, keys)
            except StoreError as error:
                self._settle_if_in_doubt(error)
                if await self._wait_for_store():
                    continue
                return self._submission.not_recorded(error)
            if type(verdict) is Admit:
                return await self._run_and_settle(verdict)
            if receipt:  # Deny or Replay
                return receipt
            assert isinstance(verdict, Ask | Wait)
            self._submission.committed(verdict)
            if isinstance(verdict, Wait):
                await self._wait_for_calls(verdict)
            elif not await self._wait_for_person():
                return self._submission.pending()

    def _decide(self) -> tuple[Verdict, Receipt | None]:
        """One transaction. Its locks keep what it read true until its writes are committed."""
        submission = self._submission
        read = submission.read()
        call = submission.call(self._caller.cancelled)
        verdict = decide(call, submission.evaluation.result, read)
        receipt = submission.write(verdict)
        if type(verdict) is Admit:
            self._unsettled = verdict
        return verdict, receipt

    async def _run_and_settle(self, admit: Admit) -> Receipt:
        """The admission is committed. Except for a read, `execution.run` syncs it first."""
        submission, caller = self._submission, self._caller
        running = self._runtime.resources.running
        ended = running[admit.id] = Event()
        try:
            run = await execution.run(submission, admit, caller)
            call, row = submission.evaluation, submission.row
            conclude = partial(results.conclude, self._runtime, call, row, admit, run)
            # Concluding evaluates rules on the result. Cancellation must not cut those short.
            tool = submission.evaluation.tool
            patient = caller.detached() if tool and tool.calls_host else caller
            settlement = await host.evaluate(patient, self._store, tool, conclude)
            write, keys = partial(self._settle, settlement), settlement.lock_keys
            # If the store fails now, the write is retried in the background until it succeeds.
            is_written = await self._store.transact_eventually(caller, write, keys)
            self._unsettled = None
        finally:
            running.pop(admit.id, None)
            ended.set()
        receipt = results.deliver(self._runtime, settlement, is_written)
        if run.interruption is not None:
            raise run.interruption
        if submission.evaluation.identity.root != submission.sender.root:
            return await self._collect_for_sender(receipt.result)
        return receipt

    def _settle(self, settlement: results.Settlement) -> None:
        """One transaction: the final state, the real cost, the session's memory and the record."""
        store, id = self._store, settlement.result.id
        try:
            if settlement.target:
                writer.apply(store, settlement.writes, settlement.target)
        except StateChanged:
            # Another process took this one for dead, and has given the call its final result.
            stored = snapshot.find_by_id(store, id)
            settlement.superseded_by = stored and stored.result
            if settlement.outcome.taints:
                settlement.evaluation.memory.taint()
            store.log.append("late", id, settlement.record)
            return
        for update in settlement.memory_updates:
            update()
        store.log.append("outcome", id, settlement.record)

    async def run(self) -> Receipt:
        submission, caller, runtime = self._submission, self._caller, self._runtime
        if not caller.is_async:
            interrupts.hold(caller.cancel)  # Ctrl-C cancels the call, and is raised at the end
        try:
            if outer := running_call.get(None):
                submission.nested = nesting.NestedCall(outer, caller)
            if runtime.tracer is None:
                return await self._run_until_final()
            return await spans.traced(runtime.tracer, submission, self._run_until_final)
        finally:
            self._leave_queue()
            if submission.nested:
                submission.nested.close()
            if self._unsettled and submission.row:
                # An exception has cut the call short. It ends as if its process had died.
                row = submission.row
                abandon = partial(writer.abandon, self._store, row.id)
                self._store.retry_queue.add(abandon, (row.digest, ("session", row.root)))
            if not caller.is_async:
                interrupts.release()

    async def request_approval(self) -> str | None:
        """Open a request if the call needs a person, and run nothing. Returns the request's id.

        It is for a framework that pauses its run before it makes the call.
        """
        submission = self._submission

        def open_request() -> Ask | Wait | None:
            # The call is decided again when it is made, so there is nothing to wait for now.
            read = submission.read(alone=True)
            if read.earlier:
                return None
            verdict = decide(submission.call(False), submission.evaluation.result, read)
            if isinstance(verdict, Ask) or (isinstance(verdict, Wait) and verdict.joins):
                submission.write(verdict)
                return verdict
            return None

        await self._evaluate()
        if verdict := await self._store.transact(
            self._caller, open_request, submission.lock_keys()
        ):
            submission.committed(verdict)
        return submission.known_id

    async def find(self) -> str | None:
        """Return the id of the call that the submission's replay key leads to. Nothing changes."""
        await self._evaluate()
        await self._store.transact(
            self._caller, self._submission.read, self._submission.lock_keys()
        )
        return self._submission.known_id

    async def _evaluate(self) -> None:
        submission, caller, loader = self._submission, self._caller, self._runtime.loader
        if loader.has_changed():
            await caller.offload(loader.current)
        loaded, name = loader.loaded, submission.own.name
        tool = loaded.policy.by_any_name.get(name) if type(name) is str else None
        await host.evaluate(caller, self._store, tool, partial(submission.evaluate, loaded))

    async def _collect_for_sender(self, result: Result) -> Receipt:
        """The call ran as another session. Its sender gets the result as any stored result."""
        receipt = await self._run_until_final()
        if receipt.refusal and receipt.refusal.code is Code.STORE_FAILED:
            return Receipt(results.held_back(result, is_read=False))
        return receipt._replace(replayed=False)

    def _settle_if_in_doubt(self, error: StoreError) -> None:
        submission, admit, self._unsettled = self._submission, self._unsettled, None
        if admit and isinstance(error, InDoubt):
            # The admission may have been committed. If so, the record must show that nothing ran.
            run = execution.Run([Outcome("not_started", detail=str(error), stopped_by="store")])
            settlement = results.conclude(
                self._runtime, submission.evaluation, submission.row, admit, run
            )
            write = partial(self._settle, settlement)
            self._store.retry_queue.add(write, settlement.lock_keys, error.happened)

    async def _wait_for_store(self) -> bool:
        """Returns whether to try again, because a person may yet answer this caller's request."""
        submission = self._submission
        request = submission.earlier and submission.earlier.request
        if not (request and self._has_waited_for_person) or self._caller.cancelled:
            return False
        if time.monotonic() > self._give_up or self._store.now() >= request.expires:
            return False
        await self._caller.sleep(_STORE_RETRY_SECONDS)
        return True

    async def _wait_for_turn(self, queue_name: str) -> None:
        self._slot = self._runtime.queue.join(queue_name)
        if not self._slot.is_set:
            self._submission.options.before_wait()
            await self._caller.wait(self._slot)
            await self._after_wait()

    def _leave_queue(self) -> None:
        if self._queue_name and self._slot:
            self._runtime.queue.leave(self._queue_name, self._slot)
            self._slot = None

    async def _wait_for_calls(self, wait: Wait) -> None:
        if wait.blockers:
            ended = self._runtime.resources.running.get(wait.blockers[0].call.id)
            self._submission.options.before_wait()
            await self._caller.wait(ended or Event(), 1.0 if ended else _POLL_SECONDS)
            await self._after_wait()

    async def _wait_for_person(self) -> bool:
        """Returns whether to make another pass: after an answer, or to withdraw the request."""
        submission, caller, options = self._submission, self._caller, self._submission.options
        may_withdraw = submission.opened_request and not options.outlives_caller
        if options.on_request and not caller.cancelled:
            await options.on_request(self._request())
        if caller.cancelled or time.monotonic() >= self._give_up:
            return caller.cancelled and may_withdraw
        if not options.holds_queue:
            self._leave_queue()
        self._has_waited_for_person = True
        options.before_wait()
        request, seconds = self._request(), self._give_up - time.monotonic()
        if await self._runtime.approval_waiter.wait(request, caller, seconds, options.ask):
            await self._after_wait()
            return True
        return caller.cancelled and may_withdraw

    def _request(self) -> Request:
        submission = self._submission
        assert submission.earlier is not None and submission.earlier.request is not None
        call = submission.evaluation
        request = as_request(submission.earlier.request, call.tool.quorum if call.tool else None)
        check_edit = partial(edits.check_edit, self._runtime, request, maker=call.identity)
        return dataclasses.replace(request, check_edit=check_edit)

    async def _after_wait(self) -> None:
        if (after_wait := self._submission.options.after_wait) and not self._caller.cancelled:
            await after_wait()
