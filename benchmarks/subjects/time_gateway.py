import itertools
import json
import statistics

from benchmarks.subjects import job
from gateway import Gateway, Tool

RULES = [{"deny": "args.amount > 1000"}, {"require": "args.email.endsWith('@example.com')"}]
SPEND = {"spend": {"refunds": "args.amount"}}
PAYMENT = {"effect": "irreversible", "rules": [*RULES, {"allow": "args.amount <= 100"}], **SPEND}
READ = {"effect": "read", "rules": [*RULES, {"ask": "args.amount > 100"}]}
WRITE = READ | {"effect": "write", **SPEND}


def policy_file(folder, entries, tools=20, **top):
    """A file, as users have it: the gateway then looks for changes at every call."""
    # No two rules are alike, so that none can stand for another.
    others = {
        f"tool_{number}": {"effect": "read", "rules": [{"deny": f"args.n > {10 + number}"}]}
        for number in range(tools - len(entries))
    }
    policy = {"version": 1, "name": "benchmark", "tools": entries | others, **top}
    if any("spend" in entry for entry in entries.values()):
        policy["budgets"] = {"refunds": {"limit": 10**12, "per": "day"}}
    (folder / "policy.yaml").write_text(json.dumps(policy))
    return folder / "policy.yaml"


def other_tools(count):
    def definition(number):
        fields = {"n": {"type": "integer"}, f"note_{number}": {"type": "string"}}
        return {"name": f"tool_{number}", "input_schema": {"type": "object", "properties": fields}}

    return [Tool(definition(number), dict) for number in range(count)]


def opener(folder, entries, functions, tools=20, *, confined=False, store=None, **top):
    if confined:
        entries = {name: entry | {"sandbox": {}} for name, entry in entries.items()}
    path = policy_file(folder, entries, tools, defaults={"sandbox": "none"}, **top)
    return lambda: Gateway(
        path,
        tools=[*functions, *other_tools(tools - len(entries))],
        store=store or folder / "store",
    )


def shop(folder, entry, tools=20, **options):
    return opener(folder, {"refund": entry}, [job.refund], tools, **options)()


def _allows(session):
    return lambda args: session.check("refund", args).verdict == "allow"


def check(folder, tools=20, *, again=False):
    with shop(folder, PAYMENT, tools) as gateway:
        earlier = gateway.session()
        job.expect(earlier.call("refund", job.arguments()).status, "ok")  # the budget has a row
        yield from job.decisions(_allows(earlier if again else gateway.session()))


def load(folder, tools):
    start, opened = opener(folder, {"refund": PAYMENT}, [job.refund], tools), []

    def loaded():
        opened.append(start())
        return _allows(opened[0].session())

    for seconds in job.loads(loaded):
        opened.pop().close()
        yield seconds


def _refunder(session):
    return lambda args: session.call("refund", args).value


def read(folder, entry=READ, timeout="30s", **options):
    with shop(folder, entry | {"timeout": timeout}, **options) as gateway:
        yield from job.refunds(_refunder(gateway.session()))


def sessions(folder):
    with shop(folder, WRITE | {"timeout": "none"}) as gateway:
        yield from job.at_once([_refunder(gateway.session()) for _ in range(job.SESSIONS)])


def write(folder, **options):
    return read(folder, WRITE, **options)


def wrapped(folder):
    with shop(folder, READ) as gateway:
        refund = gateway.session().wrap(job.refund)
        yield from job.refunds(lambda args: isinstance(told := refund(**args), dict) and told)


def async_read(folder, calls=1):
    async def refund(order_id: str, amount: float, email: str):
        return job.refund(order_id, amount, email)

    with opener(folder, {"refund": READ}, [refund])() as gateway:
        session = gateway.session()

        async def call(args):
            return (await session.acall("refund", args)).value

        yield from job.awaited(call, calls)


def handle(folder, calls=1):
    def answers(batch):
        blocks = [
            {"type": "tool_use", "id": f"toolu_{number}", "name": "refund", "input": args}
            for number, args in enumerate(batch)
        ]
        response = {
            "id": f"msg_{batch[0]['order_id']}",
            "type": "message",
            "role": "assistant",
            "model": "claude-haiku-4-5",
            "content": blocks,
            "stop_reason": "tool_use",
            "usage": {"input_tokens": 500 + next(turns), "output_tokens": 50 + batch[0]["amount"]},
        }
        results = session.handle(response)[-1]["content"]
        return [None if one.get("is_error") else json.loads(one["content"]) for one in results]

    with shop(folder, READ, limits={"steps": 10**9}) as gateway:
        session, turns = gateway.session(), itertools.count()
        yield from job.batches(answers, calls)


def sized(folder, *, confined=False, **payload):
    from benchmarks.subjects import payloads

    entries = {"document": {"effect": "read", "rules": [{"deny": "args.pages > 10"}]}}
    with opener(folder, entries, [payloads.tool(**payload)], confined=confined)() as gateway:
        session = gateway.session()
        yield from payloads.calls(lambda args: session.call("document", args).value, **payload)


def long_session(folder, after):
    """The median of each hundred calls, in a session that has made `after` already."""

    def get_order(order_id: str):
        return {"id": order_id, "status": "delivered", "note": f"Left with {order_id.lower()}."}

    remember = [{"fact": "order", "key": "args.order_id"}]
    rules = [
        {"require": 'fact("order", args.order_id).status == "delivered"'},
        {"deny": 'history("refund", "order_id", args.order_id) > 0'},
        {"deny": "session.tainted && !trusted(args.email)"},
    ]
    entries = {
        "get_order": {"effect": "read", "remember": remember},
        "refund": WRITE | {"rules": [*WRITE["rules"], *rules]},
    }

    def look_up_and_refund(args):
        session.call("get_order", {"order_id": args["order_id"]})
        return session.call("refund", args).value

    def pairs():
        while True:
            args = job.arguments()
            session.trust(f"Please refund {args['order_id']} to {args['email']}, thanks.")
            seconds, result = job.timed(look_up_and_refund, args)
            job.expect(result, job.refund(**args))
            yield seconds

    with opener(folder, entries, [get_order, job.refund])() as gateway:
        session, timings = gateway.session(), pairs()
        job.expect(look_up_and_refund(job.arguments()), None)  # the user never gave that address
        for _ in range(after // 2):
            next(timings)
        while True:
            yield statistics.median(itertools.islice(timings, 50)) / 2
