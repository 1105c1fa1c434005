"""What is timed, beside what, and the targets."""

from benchmarks.report import Table
from benchmarks.timing import PEERS, Case, Row

# Ten times the input may cost "about" ten times as much: large values also outgrow the caches.
TENFOLD = 13
SIZES = {"100 B": 100, "100 kB": 100_000, "5 MB": 5_000_000}
PAYLOADS = [
    (f"{shape.capitalize()} {way}", {"shape": shape, "way": way})
    for way in ("argument", "result")
    for shape in ("text", "nested")
]


def case(name, *, peer=None, less=None, **options):
    module = name.partition(".")[0]
    return Case(name, options, module if module in PEERS else peer, less)


def beside(title, work, peers=(), target=None, timing=None, **options):
    """A row in which the gateway and each peer run their generator of this name."""
    others = {peer: case(f"{peer}.{work}", **options) for peer in peers}
    return Row(title, case(f"gateway.{work}", **options), others, target, **(timing or {}))


def grown(title, large, small, against, target=TENFOLD, **timing):
    return Row(title, large, {against: small}, target, **timing)


def deciding():
    peers = ("cedarpy", "edictum")
    yield beside("`check`, 20 tools", "check", peers, 3)
    yield beside("`check`, 1,000 tools", "check", peers, 30, tools=1000)
    others = {peer: case(f"{peer}.check") for peer in peers}
    yield Row("`check`, 20 tools, after a refund", case("gateway.check", again=True), others)
    yield beside("`check`, 20 tools, 5 ms apart", "check", peers, timing={"pause": 0.005})


def calling():
    readers = {peer: case(f"{peer}.read") for peer in ("tenuo", "edictum")}
    writers = {"tenuo": case("tenuo.write")}
    yield Row("`call`, a read, `timeout: none`", case("gateway.read", timeout="none"), readers, 3)
    yield Row("The same with a deadline", case("gateway.read"), readers, 1.7)
    ours = case("gateway.write", timeout="none")
    yield Row("`call`, a synced write with a budget, `timeout: none`", ours, writers, 2)
    yield Row("The same with a deadline", case("gateway.write"), writers)
    yield beside("160 synced writes from 16 sessions at once", "sessions", ("tenuo",), 2)
    yield beside("`acall`, a read", "async_read", ("tenuo", "edictum"), 2.5)
    yield beside("`acall`, 50 reads at once", "async_read", ("tenuo", "edictum"), calls=50)
    yield beside("`handle`, one read, usage priced", "handle")
    yield beside("`handle`, 50 reads, usage priced", "handle", calls=50)


def sandbox():
    ours, others = case("gateway.read", confined=True), {"bubblewrap": case("bubblewrap.read")}
    timing = {"needs": "bwrap", "round_seconds": 0.2, "most_seconds": 6}
    yield Row("`call`, fresh sandbox, 10 ms apart", ours, others, 20, pause=0.01, **timing)
    yield Row("`call`, fresh sandbox, back to back", ours, others, 8, **timing)


def mcp():
    ours = case("mcp.read", proxy="gateway", less={"proxy": None})
    others = {"avakill": case("mcp.read", proxy="avakill", less={"proxy": None}, peer="avakill")}
    yield Row("MCP stdio, time added to a read", ours, others, 2, most_seconds=5)
    yield Row("The same, 10 ms apart", ours, others, pause=0.01, most_seconds=5)
    others = {"avakill": case("commands.avakill_hook", peer="avakill")}
    yield Row("The hook's decision, whole process", case("commands.hook"), others, 10)
    yield Row("The hook's report after a call", case("commands.hook", report=True), {})


def frameworks():
    for title, framework, peers in (
        ("LangChain", "langchain", ("edictum", "tenuo")),
        ("LangGraph", "langgraph", ("edictum", "tenuo")),
        ("OpenAI Agents SDK", "openai_agents", ("edictum",)),
        ("Pydantic AI", "pydantic_ai", ()),
        ("Anthropic's tool runner", "tool_runner", ()),
    ):
        ours, *others = (
            case(f"frameworks.{framework}", guard=guard, less={"guard": None}, peer=peer)
            for guard, peer in (("gateway", None), *zip(peers, peers, strict=True))
        )
        yield Row(title, ours, dict(zip(peers, others, strict=True)), most_seconds=5)
    yield beside("`session.wrap`, the call alone", "wrapped")


def sizes():
    brief = {"rounds": 5, "round_seconds": 0.04, "most_seconds": 1}
    for title, payload in PAYLOADS:
        for label, size in SIZES.items():
            peers = ("tenuo", "edictum")
            yield beside(f"{title}, {label}", "sized", peers, timing=brief, size=size, **payload)
    for title, payload in PAYLOADS:
        for label, size in SIZES.items():
            ours = case("gateway.sized", size=size, confined=True, **payload)
            others = {"bubblewrap": case("bubblewrap.sized", size=size, **payload)}
            yield Row(f"{title}, {label}, sandboxed", ours, others, needs="bwrap", **brief)


def starting():
    peers = {"edictum": "Edictum", "tenuo": "Warrant", "avakill": "Guard"}
    others = {
        peer: case("commands.importing", statement=f"from {peer} import {name}", peer=peer)
        for peer, name in peers.items()
    }
    for statement in ("import gateway", "from gateway import Gateway"):
        ours = case("commands.importing", statement=statement)
        yield Row(f"`{statement}`", ours, others, 2, limit=0.1, rounds=5)
    others = {p: case("commands.first_call", subject=p, peer=p) for p in ("tenuo", "edictum")}
    ours = case("commands.first_call", subject="gateway")
    yield Row("A process that loads 20 tools and calls one", ours, others, rounds=5)
    others = {"avakill": case("commands.helping", program="avakill", peer="avakill")}
    yield Row("`gateway --help`", case("commands.helping", program="gateway"), others, rounds=5)
    for tools in (100, 1000):
        yield beside(f"Loading {tools:,} tools", "load", ("cedarpy", "edictum"), tools=tools)


def service():
    for title, work in (("a read", "read"), ("a write with a budget", "write")):
        library, postgres = case(f"gateway.{work}"), case("service.library", work=work)
        http, both = (case("service.http", work=work, postgres=on) for on in (False, True))
        yield Row(f"HTTP, {title}", http, {"`call`": library})
        yield Row(f"PostgreSQL, {title}", postgres, {"SQLite": library}, needs="initdb")
        yield Row(f"HTTP and PostgreSQL, {title}", both, {"HTTP and SQLite": http}, needs="initdb")


def growth():
    brief = {"rounds": 5, "most_seconds": 1.5}
    for confined, where in ((False, ""), (True, ", sandboxed")):
        for title, payload in PAYLOADS:
            large, small = (
                case("gateway.sized", size=size, confined=confined, **payload)
                for size in (5_000_000, 500_000)
            )
            yield grown(f"{title}, 5 MB{where}", large, small, "500 kB", **brief)
    large, small = (case("gateway.handle", calls=calls) for calls in (50, 5))
    yield grown("`handle`, 50 reads", large, small, "5 reads")
    large, small = (case("gateway.load", tools=tools) for tools in (1000, 100))
    yield grown("Loading 1,000 tools", large, small, "100 tools", **brief)
    # With the warm-up, ten rounds of a hundred calls.
    late, early = (case("gateway.long_session", after=calls) for calls in (9000, 0))
    title = "A call in the last thousand of a session of 10,000"
    yield grown(title, late, early, "the first thousand", 1.3, rounds=9, round_seconds=0)
    many, one = (case("users.write", users=users) for users in (10_000, 1))
    yield grown("A new session and a write, among 10,000 users", many, one, "one user", 1.2)


TABLES = {
    "deciding": Table("Deciding", list(deciding())),
    "calling": Table("Calling", list(calling())),
    "sandbox": Table("The sandbox", list(sandbox())),
    "mcp": Table("MCP and Claude Code", list(mcp())),
    "frameworks": Table("Time added to a framework's run", list(frameworks())),
    "service": Table("HTTP and PostgreSQL", list(service()), against_itself=True),
    "sizes": Table("Large values", list(sizes())),
    "starting": Table("Starting", list(starting())),
    "growth": Table("Growth", list(growth()), against_itself=True),
}
