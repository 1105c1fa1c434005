import asyncio
import dataclasses

import pytest

from gateway import ApprovalRequested, CallEnded, CallStarted, Pending
from tests.adapters.loopback import MODELS, body_of, calls, says
from tests.adapters.threads import threads_in_calls

CLAUDE = MODELS["anthropic"]
ORDER, REFUND = ("get_order", {"order_id": "A7"}, "c1"), ("refund", {"amount": 5}, "c2")


async def never(request):
    await asyncio.Event().wait()


def run(session, server, is_async, format="anthropic", **options):
    options |= {"model": MODELS[format], "format": format}
    client = server.client(format, is_async=is_async)
    if is_async:
        return asyncio.run(session.arun(client, "Go.", **options))
    return session.run(client, "Go.", **options)


@pytest.mark.slow
@pytest.mark.parametrize("is_async", [False, True])
def test_each_call_reports_its_start_request_and_end(open_shop, server, format, is_async):
    shop, events = open_shop(approver=never), []

    def on_event(event):
        events.append(event)
        if isinstance(event, ApprovalRequested):
            shop.gateway.approvals.approve(event.request.id, by="ann")

    server.play(calls(ORDER, REFUND), says("Done."))
    done = run(shop.session, server, is_async, format, on_event=on_event, stream=True)
    assert events == [
        CallStarted("c1", *ORDER[:2]),
        CallEnded("c1", *ORDER[:2], done.results[0]),
        CallStarted("c2", *REFUND[:2]),
        ApprovalRequested("c2", *REFUND[:2], events[3].request),
        CallEnded("c2", *REFUND[:2], done.results[1]),
    ]
    assert (done.results[1].status, done.results[1].id) == ("ok", events[3].request.id)
    with pytest.raises(dataclasses.FrozenInstanceError):
        events[0].tool = "refund"


@pytest.mark.parametrize("is_async", [False, True])
def test_the_request_is_reported_without_waiting_too(shop, server, is_async):
    events = []

    async def later(event):
        await asyncio.sleep(0)
        events.append(event)

    server.play(calls(REFUND))
    with pytest.raises(Pending) as stop:
        run(shop.session, server, is_async, wait=False, on_event=later)
    _, asked, ended = events
    assert ([asked.request.id], ended.result.status) == (stop.value.ids, "pending")
    shop.gateway.approvals.approve(asked.request.id)
    shop.session.handle(stop.value.response, on_event=events.append)
    assert [type(event) for event in events[3:]] == [CallStarted, CallEnded]
    assert shop.ran == [("refund", 5)]


def test_a_callback_cannot_change_the_call(shop):
    response = body_of(calls(ORDER), "anthropic")
    shop.session.handle(response, on_event=lambda event: event.args.update(order_id="B1"))
    assert shop.ran == [("get_order", "A7")]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("kind", [CallStarted, ApprovalRequested])
def test_a_callbacks_error_cancels_the_turn(open_shop, server, is_async, kind):
    def on_event(event):
        if isinstance(event, kind):
            raise ConnectionError("The browser has gone.")

    shop = open_shop(approver=never)
    server.play(calls(REFUND, ("add_note", {})))
    with pytest.raises(ConnectionError) as stop:
        run(shop.session, server, is_async, on_event=on_event)
    assert [result.ok for result in stop.value.results] == [False, False]
    assert (shop.ran, shop.gateway.approvals.list()) == ([], [])


def test_cancelling_a_run_inside_its_callback_withdraws_the_request(open_shop, server):
    shop = open_shop(approver=never)
    server.play(calls(REFUND))

    async def main():
        async def on_event(event):
            if isinstance(event, ApprovalRequested):
                task.cancel()
                await asyncio.Event().wait()

        client = server.client(is_async=True)
        task = asyncio.create_task(
            shop.session.arun(client, "Go.", model=CLAUDE, on_event=on_event)
        )
        await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(main())
    assert (shop.ran, shop.gateway.approvals.list()) == ([], [])


def test_waiting_runs_hold_no_thread(open_shop, server):
    shop, count = open_shop(approver=never), 12
    server.play(*[calls(REFUND)] * count, *[says("Done.")] * count)

    async def main():
        client, events = server.client(is_async=True), asyncio.Queue()
        sessions = [shop.gateway.session(user=f"u{number}") for number in range(count)]
        runs = asyncio.gather(
            *(one.arun(client, "Go.", model=CLAUDE, on_event=events.put) for one in sessions)
        )
        seen = [await events.get() for _ in range(2 * count)]
        held = threads_in_calls()
        for event in seen:
            if isinstance(event, ApprovalRequested):
                shop.gateway.approvals.approve(event.request.id)
        await runs
        return held

    assert asyncio.run(main()) == 0
    assert shop.ran == [("refund", 5)] * count
