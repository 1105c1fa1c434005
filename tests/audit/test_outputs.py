"""CSV, spans, and what the commands print on a terminal."""

import csv
import io
import os
import re
import sys

import pexpect
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from rich.cells import cell_len

from gateway import Gateway
from gateway.cli.audit import display
from tests.audit.shop import HOSTILE, audit, hostile_day, open_shop, trade
from tests.support import ROOT, policy

pytestmark = pytest.mark.both_stores


def spreadsheet(*options):
    text = audit("export", "--format", "csv", *options).stdout_bytes.decode("utf-8-sig")
    return list(csv.DictReader(io.StringIO(text, newline="")))


def on_terminal(*arguments, **variables):
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": "", "COLUMNS": "80", **variables}
    command = ["-m", "gateway", "audit", *arguments]
    return pexpect.spawn(
        sys.executable, command, cwd=ROOT, env=environment, encoding="utf-8", timeout=90
    )


def test_csv_has_a_row_for_each_call(day):
    rows = spreadsheet("--tool", "refund")
    assert [row["status"] for row in rows] == ["ok", "denied", "ok", "unknown"]
    assert (rows[2]["approver"], rows[2]["spend"]) == ("supervisor", '{"refunds":"150"}')
    assert "Zoë" in spreadsheet()[0]["result"]
    assert audit("export", "--tool", "refund").exit_code == 2


def test_csv_cells_stay_text():
    names = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "＝1", "007", "1e5", "TRUE", "Mar 1", "'a"]
    with Gateway(policy({})) as gateway:
        for name in (*names, "\t=1", "a;=1", "a\r\n=1", "plain"):
            gateway.session().call(name, {})
    cells = [row["tool"] for row in spreadsheet()]
    assert cells == [*(f"'{name}" for name in names), "'\\t=1", "a;'=1", "a\\r\\n=1", "plain"]


def test_nothing_from_outside_can_act_on_a_terminal(store_path):
    call = hostile_day(store_path)
    for command in (["list"], ["list", "--json"], ["show", call], ["show", "ED<b>"], ["stats"]):
        printed = audit(*command).stdout
        assert "<img" in printed
        assert all(line.isprintable() for line in printed.split("\n"))
        assert "\nFORGED" not in printed
    assert HOSTILE not in on_terminal("export").read()


@pytest.mark.parametrize("command", ["list", "show ED<b>", "stats", "verify"])
def test_a_terminal_gets_80_columns_and_no_colour_if_it_says_so(day, store_path, command):
    hostile_day(store_path)
    printed = on_terminal(*command.split(), NO_COLOR="1").read()
    assert not re.search(r"\x1b\[(\d+;)*[39]\d", printed)
    lines = re.sub(r"\x1b\[[\d;]*m", "", printed).splitlines()
    assert len(lines) > 4 and max(map(cell_len, lines)) <= 80


def test_tail_follows_until_it_is_interrupted(day):
    tail = on_terminal("tail", "--tool", "get_order", "--last", "1")
    tail.expect_exact('get_order(order_id="none")')
    with open_shop() as gateway:
        gateway.session().call("refund", {"order_id": "other", "amount": 1})
        gateway.session().call("get_order", {"order_id": "fresh"})
    tail.expect(r'ok +get_order\(order_id="fresh"\)')
    assert "refund" not in tail.before
    tail.sendintr()
    tail.read()
    assert tail.wait() == 0


def test_long_work_shows_progress_on_a_terminal_only(monkeypatch, capsys):
    monkeypatch.setattr(display, "_QUIET_FOR", 0)
    with display.progress("Verifying") as show:
        assert show is None
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with display.progress("Verifying") as show:
        show(1, 4)
    assert re.fullmatch(r"\rVerifying \[#{6} {18}\]  25%\r +\r", capsys.readouterr().err)


@pytest.mark.one_store("sqlite")
def test_spans_say_what_was_decided_and_only_when_asked_for(store_path, monkeypatch):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr("opentelemetry.trace.get_tracer", provider.get_tracer)
    trade(store_path)
    assert not exporter.get_finished_spans()
    monkeypatch.setenv("GATEWAY_SPANS", "1")
    with provider.get_tracer("host").start_as_current_span("turn") as parent:
        results = trade(store_path.with_name("traced.db"))
    read, _, denied, *_ = spans = exporter.get_finished_spans()
    assert (read.name, read.parent.span_id) == ("execute_tool get_order", parent.context.span_id)
    assert read.attributes["gen_ai.operation.name"] == "execute_tool"
    assert read.attributes["gateway.call.id"] == results["read"].id
    assert read.status.is_ok and not denied.status.is_ok
    assert (denied.attributes["error.type"], denied.attributes["gateway.rule"]) == (
        "denied",
        "too-large",
    )
    assert spans[5].attributes["gen_ai.tool.call.id"] == "toolu_0"
    assert not any("A7" in span.to_json() for span in spans)
