"""The report, in Chromium."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.audit.logs import opened
from tests.audit.shop import audit, hostile_day, sql

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]


@pytest.fixture
def visit(tmp_path):
    """Writes a report and opens it. Any request, dialog or error fails the test."""
    if CHROMIUM is None:
        pytest.skip("needs chromium")
    file, trouble = tmp_path / "report.html", []
    # Not shared between tests: while it runs, Playwright keeps an event loop in this thread.
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET).new_page()
        page.set_default_timeout(90_000)
        page.on("request", lambda request: request.url == file.as_uri() or trouble.append(request))
        page.on("dialog", lambda dialog: (trouble.append(dialog), dialog.dismiss()))
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(error))

        def visit(*options, exit_code=0):
            assert audit("report", "-o", file, *options).exit_code == exit_code
            page.goto(file.as_uri())
            return page

        yield visit
    assert trouble == []


def statuses(page):
    return page.locator("#rows .status").all_inner_texts()


def test_it_sums_up_and_can_be_searched(day, store_path, visit, monkeypatch):
    page = visit()
    assert "Log intact" in page.inner_text("#verdict")
    assert page.locator("#figures b").all_inner_texts()[:5] == ["6", "2", "1", "1", "1"]
    assert "1 unknown outcome" in page.inner_text("#attention")
    for chart, total in (("calls", 6), ("spend", 180)):
        bars = page.locator(f"#{chart}-chart rect title").all_text_contents()
        assert sum(int(bar.split()[2]) for bar in bars) == total
    page.fill("#search", "SUPERVISOR a9")
    page.click("#rows .status")
    page.wait_for_selector("#rows dl")
    assert day["edited"].id in page.inner_text("#rows dl")
    page.click("#attention button:text('noon')")
    assert statuses(page) == ["unknown", "error", "answer"]

    monkeypatch.setattr("gateway.audit.report.MOST_CALLS", 1)
    assert statuses(visit()) == ["answer", "error", "unknown", "denied"]
    assert "the newest 1," in page.inner_text("#found")
    assert "No calls" in visit("--until", "2001-01-01").inner_text("header")
    sql(store_path, "DELETE FROM records WHERE position > 6")
    assert "Verification failed" in visit(exit_code=1).inner_text("#verdict")


def test_markup_and_control_characters_in_every_field_stay_text(store_path, visit):
    hostile_day(store_path)
    page = visit("--session", "FORGED<b>")
    page.eval_on_selector_all("details", "all => all.forEach(one => one.open = true)")
    page.wait_for_function("() => !document.querySelector('details:not(:has(dl))')")
    text = page.text_content("main") + page.text_content("header")
    assert text.count("</script><img src=x onerror=alert(1)>") > 50
    assert "\\x1b[2J" in text and all(line.isprintable() for line in text.split("\n"))
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)
    for width in (1280, 400):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("() => document.documentElement.scrollWidth") <= width


def test_many_calls_are_drawn_a_page_at_a_time(visit):
    with opened() as store, store.transaction():
        for number in range(3000):
            fields = {"tool": "t", "args": f"n{number}.", "verdict": "deny", "status": "denied"}
            store.log.append("decision", f"{number:021x}", fields)
    page = visit()
    assert len(statuses(page)) == 50
    page.click("#more")
    assert len(statuses(page)) == 250
    page.fill("#search", "n7.")
    assert page.locator("#rows code").all_inner_texts() == ["t n7."]


def test_it_is_private_and_never_replaces_the_store(day, store_path, tmp_path):
    audit("report", "-o", tmp_path / "report.html")
    assert os.listdir(tmp_path) == ["report.html"]
    assert (tmp_path / "report.html").stat().st_mode & 0o777 == 0o600
    for target in (store_path, f"{store_path}.key", tmp_path, tmp_path / "absent/report.html"):
        assert audit("report", "-o", target).exit_code == 2
    assert audit("verify").exit_code == 0
