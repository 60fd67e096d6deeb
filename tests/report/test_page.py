"""The page in a real browser, with the network off."""

import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
HOSTILE = '"><script>document.title="taken"</script><img src=x onerror=alert(1)> $x$ {{ 7*7 }}'

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        # Chromium's own services would look up their hosts even for a page that is offline.
        no_lookups = ["--host-resolver-rules=MAP * ~NOTFOUND"]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=no_lookups)


@pytest.fixture
def open_report(browser):
    """Afterwards, the page must have asked for nothing and complained of nothing."""
    context = browser.new_context(offline=True)
    page, complaints, requests = context.new_page(), [], []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(error))
    page.on("dialog", lambda dialog: complaints.append(dialog.message))
    page.on("request", lambda request: requests.append(request.url))

    def visit(results):
        page.goto((results.report / "index.html").as_uri())
        return page

    yield visit
    assert (complaints, requests) == ([], [page.url.partition("#")[0]])
    context.close()


def models_listed(page):
    return page.locator("#verdicts tbody tr:visible td:first-child").all_inner_texts()


def test_plots_are_drawn_and_tables_sort(results, open_report):
    results.timed("middle", tvm=9, eager=20, onnxruntime=12)
    results.failed("broken")
    results.timed("slowest", tvm=100, eager=90)
    results.timed("quickest", tvm=2, eager=30, onnxruntime=12)
    results.tuned("conv", 3000, 1000)
    results.write()
    page = open_report(results)

    plots = page.locator("figure svg").all()
    assert len(plots) == 2 + 3 * 3
    for plot in plots:
        assert plot.bounding_box()["height"] > 100
        assert plot.locator("path").count() > 5
    heading = page.locator("#verdicts th", has_text="Tuned, ms")
    heading.click()
    assert models_listed(page) == ["quickest", "middle", "slowest", "broken"]
    heading.click()
    assert models_listed(page) == ["slowest", "middle", "quickest", "broken"]
    page.get_by_role("link", name="broken").click()
    assert "Traceback" in page.locator("#failures pre:visible").inner_text()

    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


def test_hostile_text_is_shown_as_text(results, open_report):
    results.timed(HOSTILE, tasks=("<b>$\\bad{$",), tvm=1, eager=2)
    results.failed("broken", HOSTILE)
    results.write(config={"models": [HOSTILE]}, notes=[HOSTILE])
    page = open_report(results)

    assert page.title() == "tunemill report"
    assert (page.locator("script").count(), page.locator("img, b").count()) == (1, 0)
    assert models_listed(page)[0] == HOSTILE
    assert page.locator(".reason").inner_text() == HOSTILE


def test_500_models_make_a_small_page_that_can_be_filtered(results, open_report, monkeypatch):
    monkeypatch.setattr("tunemill.report.page.MOST_PLOTTED", 1)
    for index in range(7):
        results.timed(f"net{index:03}", tvm=1 + index, eager=5)
    for index in range(7, 500):
        results.subjects.append(replace(results.subjects[index % 7], model=f"net{index:03}"))
    results.write()
    page = open_report(results)

    assert (results.report / "index.html").stat().st_size < 3_500_000
    assert page.locator("figure").count() == 2 + 2
    page.locator("#filter").fill("NET49")
    assert models_listed(page) == [f"net{index}" for index in range(490, 500)]
