"""The page in real Chromium."""

import pytest
from playwright.sync_api import sync_playwright

import bench
from benchmarks.reporting import many_results
from tests.support.helpers import STORED
from tests.support.results import AWKWARD_NAMES, changed, failed, named_everywhere, real, stored

pytestmark = pytest.mark.slow

# Each piece of text that leaves its cell, picture or page, or that lies on another in a plot.
MISPLACED = """() => {
  for (const details of document.querySelectorAll("details")) details.open = true;
  for (const body of document.querySelectorAll("#all tbody")) body.classList.add("open");
  const found = [], range = document.createRange();
  const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    const node = walker.currentNode;
    range.selectNode(node);
    const box = range.getBoundingClientRect();
    if (!node.data.trim() || !box.width) continue;
    for (const selector of ["td, th, svg", "figure, article", "html"]) {
      const frame = node.parentElement.closest(selector)?.getBoundingClientRect();
      if (frame && (box.left < frame.left - 1 || box.right > frame.right + 1)) found.push(node.data);
    }
  }
  for (const plot of document.querySelectorAll(".plot")) {
    const boxes = [...plot.querySelectorAll("text")].map((text) => [text, text.getBoundingClientRect()]);
    boxes.forEach(([text, a], index) => {
      const overlaps = ([, b]) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1
        && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 1;
      if (boxes.slice(0, index).some(overlaps)) found.push(text.textContent);
    });
  }
  return found;
}"""


@pytest.fixture(scope="module")
def browser(chromium_path):
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium_path)


@pytest.fixture
def show(browser):
    """Opens a report, which may then ask for nothing but itself and log nothing."""
    pages, noise = [], []

    def open_report(results, width=1280, **options):
        address = bench.report(results).resolve().as_uri()
        page = browser.new_page(viewport={"width": width, "height": 800}, offline=True, **options)
        page.on("request", lambda request: request.url == address or noise.append(request.url))
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda message: noise.append(message))
        page.goto(address)
        pages.append(page)
        return page

    yield open_report
    for page in pages:
        page.close()
    assert not noise


def column(page, index):
    return page.locator(f"#all tbody:visible tr:first-child > :nth-child({index})").all_inner_texts()


def test_tables_sort_by_value_with_the_figureless_last(show):
    page = show([*stored(), failed(real("vgg16"))])
    speeds = sorted(result.timing.throughput for result in stored())
    for expected in (speeds, speeds[::-1]):
        page.locator("#all").get_by_role("button", name="Items/s").click()
        *figures, last = column(page, 6)
        assert [float(text.replace(",", "")) for text in figures] == pytest.approx(expected, rel=0.01)
        assert last == "–"
    page.locator("#all").get_by_role("button", name="Workload").click()
    assert column(page, 1)[0].startswith("alexnet")


def test_the_filter_keeps_rows_with_every_word(show):
    page = show(STORED)
    page.locator("#results input").fill("ALEXNET int8 -h100 -h200")
    assert (column(page, 1), column(page, 2), column(page, 3)) == (["alexnet"], ["cpu"], ["int8"])
    assert page.locator("#results output").inner_text() == f"1 of {len(stored())}"
    page.locator("#results input").fill("")
    assert len(column(page, 1)) == len(stored())


@pytest.mark.parametrize("width", [375, 1280])
def test_a_figure_leads_to_its_command_even_when_filtered_out(show, width):
    page = show(STORED / "h100/warm", width)
    page.locator("#results input").fill("vgg16")
    page.locator("#answers dd a").first.click()
    assert page.locator("#all code:visible").all_inner_texts() == [real("squeezenet1.0").command]
    page.locator("#all").get_by_role("link", name="squeezenet1.0").click()
    assert page.locator("#all code:visible").count() == 0


def test_links_work_without_scripts(show):
    page = show([real("alexnet")], java_script_enabled=False)
    page.locator("#answers dd a").first.click()
    assert "700 W" in page.locator("#all").inner_text()


@pytest.mark.parametrize("name", AWKWARD_NAMES)
def test_names_stay_text(show, name):
    page = show(named_everywhere(name))
    assert page.locator("script").count() == 1 and page.locator("img").count() == 0
    for section in page.locator("section").all():
        assert name in section.inner_text()


def twelve():
    long = changed(real("c3d"), workload__name="a_long_name_" * 9, device__name="W" * 60)
    return [*stored("h100/warm"), *stored("cpu")[:4], long, failed(real("vgg16"), precision="int8")]


@pytest.mark.parametrize("width", [360, 1030, 1280])
@pytest.mark.parametrize(
    "results",
    [lambda: [real("alexnet")], twelve, lambda: STORED, lambda: many_results(500)],
    ids=["1", "12", "stored", "500"],
)
def test_no_label_is_cut_or_overlaps(show, results, width):
    assert show(results(), width).evaluate(MISPLACED) == []


def test_the_page_is_dark_on_a_dark_screen_and_whole_on_white_paper(show):
    page = show(STORED, 720, color_scheme="dark")
    paper = "getComputedStyle(document.body).backgroundColor"
    assert page.evaluate(paper) == "rgb(20, 24, 29)"
    page.emulate_media(media="print")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert page.evaluate(paper) == "rgb(255, 255, 255)" and page.locator("details:not([open])").count() == 0
    assert page.evaluate(MISPLACED) == []
