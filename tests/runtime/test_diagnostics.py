"""Diagnostics are events: a line in a terminal, JSON on request, and the host's logging."""

import json
import logging
import logging.handlers
import queue
import sys

import pytest

from gateway.base import diagnostics
from gateway.base.masking import Masker


def report():
    masker = Masker(["plum-and-pear"])
    diagnostics.hide_secrets_of(masker)
    diagnostics.warning("odd", "It said {text}.", text="{0} plum-and-pear\x1b[2J", call="c1")


LINE = "It said {0} [masked]\\x1b[2J."


def test_a_line_has_the_message_and_the_other_fields(capsys):
    report()
    assert capsys.readouterr().err == f"gateway warning: {LINE} call=c1\n"


def test_json_on_request(capsys, monkeypatch):
    monkeypatch.setenv("GATEWAY_LOG_FORMAT", "json")
    report()
    printed = capsys.readouterr().err
    event = json.loads(printed)
    assert (event["event"], event["level"], event["call"]) == ("odd", "warning", "c1")
    assert event["text"] == "{0} [masked]\x1b[2J" and "\x1b" not in printed


@pytest.mark.parametrize("level", ["warning", "off"])
def test_the_hosts_logging_gets_the_event(caplog, capsys, monkeypatch, level):
    monkeypatch.setenv("GATEWAY_LOG", level)
    report()
    (record,) = caplog.records
    assert (record.name, record.getMessage(), record.gateway_event) == ("gateway", LINE, "odd")
    assert record.gateway_fields["call"] == "c1"
    assert bool(capsys.readouterr().err) == (level != "off")


def test_a_host_that_logs_to_the_terminal_sees_each_event_once(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler(sys.stderr)])
    report()
    assert capsys.readouterr().err == f"{LINE}\n"


def test_a_host_with_a_queue_gets_the_event_in_place_of_stderr(capsys, monkeypatch):
    events = queue.SimpleQueue()
    monkeypatch.setattr(logging.root, "handlers", [logging.handlers.QueueHandler(events)])
    report()
    assert (events.qsize(), capsys.readouterr().err) == (1, "")


@pytest.mark.parametrize("level, lines", [(logging.NOTSET, 1), (logging.ERROR, 0)])
def test_with_no_handler_the_loggers_level_decides(level, lines, caplog, capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    caplog.set_level(level, "gateway")
    report()
    assert capsys.readouterr().err.count(LINE) == lines
