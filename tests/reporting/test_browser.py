"""The page in real Chromium."""

import pytest
from playwright.sync_api import sync_playwright

import bench
from bench.results.cells import cells_of
from benchmarks.reporting import many_results
from tests.support.helpers import STORED
from tests.support.made_up import made_up, scored
from tests.support.results import AWKWARD_NAMES, changed, failed, named_everywhere, real, stored

pytestmark = pytest.mark.slow

# Each piece of text that leaves its cell, picture or page, or that lies on another in a plot.
MISPLACED = """() => {
  for (const details of document.querySelectorAll("details")) details.open = true;
  for (const body of document.querySelectorAll("#all tbody")) body.classList.add("open");
  for (const more of document.querySelectorAll(".rest")) more.click();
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


BROKEN_NUMBERS = """() => {
  const found = [], range = document.createRange();
  const walker = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    const node = walker.currentNode;
    if (node.parentElement.closest("code, svg")) continue;
    for (const number of node.data.matchAll(/(?<![\\w.])\\d[\\d.,]*\\d(e[-+]\\d+)?(?!\\w)/g)) {
      range.setStart(node, number.index);
      range.setEnd(node, number.index + number[0].length);
      if (new Set([...range.getClientRects()].map((box) => box.top)).size > 1) found.push(node.data);
    }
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
    page.locator("#results").get_by_label("Runs").select_option("all")
    unsorted = column(page, 6)
    speeds = sorted(result.timing.throughput for result in stored())
    for expected in (speeds, speeds[::-1]):
        page.locator("#all").get_by_role("button", name="Items/s").click()
        *figures, last = column(page, 6)
        assert [float(text.replace(",", "")) for text in figures] == pytest.approx(expected, rel=0.01)
        assert last == "–"
    page.locator("#all").get_by_role("button", name="Items/s").click()
    assert column(page, 6) == unsorted and page.locator("#all [aria-sort]").count() == 0
    page.locator("#all").get_by_role("button", name="Workload").click()
    assert column(page, 1)[0].startswith("alexnet")


def test_the_filter_keeps_rows_with_every_word(show):
    page = show(STORED)
    page.locator("#results input").fill("ALEXNET int8 -h100 -h200")
    assert (column(page, 1), column(page, 2), column(page, 3)) == (["alexnet"], ["cpu"], ["int8"])
    assert page.locator("#results output").inner_text() == f"1 of {len(stored())}"
    page.locator("#results input").fill("")
    assert len(column(page, 1)) == len(cells_of(stored())) < len(stored())


def test_menus_choose_a_net_a_device_and_a_batch_size_exactly(show):
    page = show(STORED)
    for title, value in {"Workload": "resnet50", "Device": "h100", "Batch": "1"}.items():
        page.locator(f"#results [name={title}]").select_option(value)
    assert [set(column(page, index)) for index in (1, 2, 4)] == [{"resnet50"}, {"h100"}, {"1"}]


@pytest.mark.parametrize(
    "question",
    [
        {},
        {"by": "latency"},
        {"by": "throughput", "max_latency": 1},
        {"by": "energy", "min_score": 90},
        {"max_latency": 0.29},
        {"max_latency": 0.05, "min_score": 66},
        {"min_score": 65, "device": "h100"},
        {"max_memory": 50, "min_throughput": 1000},
        {"max_energy": 30},
    ],
)
def test_the_controls_give_the_command_s_answer(show, question):
    sources = [STORED / "h100", STORED / "h200", STORED / "cpu"]
    page, found = show(sources), bench.pick(sources, **question).decision
    for name, value in question.items():
        control = page.locator(f"#pick [name={name.split('_')[-1]}]")
        (control.select_option if isinstance(value, str) else control.fill)(str(value))
    assert page.locator("#pick h3").inner_text() == (found.best.name if found.best else "Nothing fits")
    assert page.locator("#pick .ties a").all_text_contents() == [tie.name for tie in found.ties]
    assert page.locator("#pick .losers li").all_text_contents() == [
        f"{e.name}: {why}" for e, why in found.losers
    ]


def test_devices_side_by_side_share_a_scale(show):
    page = show(
        [
            real("resnet50"),
            real("alexnet", "h200", "fp32"),
            *stored("h100/profiles"),
            real("resnet50", "h200", "fp16"),
        ]
    )
    bars = page.locator("#latency .charts").first.locator("tr:has(rect)").all()
    scales = [
        bar.locator("rect").bounding_box()["width"] / float(bar.locator("a").inner_text()) for bar in bars
    ]
    assert len(scales) == 3 and max(scales) == pytest.approx(min(scales), rel=0.01)


def test_the_focus_stays_clear_of_the_sticky_heading(show):
    page = show(STORED)
    page.locator("#all a:visible").last.focus()
    hidden = """() => document.activeElement.getBoundingClientRect().top
      < document.querySelector("#all thead").getBoundingClientRect().bottom"""
    for _ in range(45):
        page.keyboard.press("Shift+Tab")
        assert not page.evaluate(hidden)


def test_a_phone_gets_a_short_page_with_whole_numbers_and_nothing_behind_a_hover(show):
    page = show(STORED, 320)
    assert page.evaluate("document.body.scrollHeight") < 5000
    assert page.locator("[title], svg title").count() == 0
    page.get_by_role("link", name="Energy", exact=True).click()
    assert page.locator("#energy figure").first.is_visible()
    page.locator("#results .rest").click()
    assert len(column(page, 1)) == len(cells_of(stored()))
    assert page.evaluate(MISPLACED) == page.evaluate(BROKEN_NUMBERS) == []


@pytest.mark.parametrize("width", [375, 1280])
def test_a_figure_leads_to_its_command_even_when_filtered_out(show, width):
    page = show(STORED / "h100/warm", width)
    page.locator("#results input").fill("vgg16")
    page.locator("#answers dd a").first.click()
    assert page.locator("#all code:visible").all_inner_texts() == [real("squeezenet1.0").command]
    assert page.locator("#results output").inner_text() == "1 of 6, and the row that you followed a link to"
    page.locator("#all").get_by_role("link", name="squeezenet1.0").click()
    assert page.locator("#all code:visible").count() == 0
    page.locator("#results input").fill("vgg")
    assert (column(page, 1), page.locator("#results output").inner_text()) == (["vgg16"], "1 of 6")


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


def many_tasks():
    names = ("top1", "accuracy", "cosine", "map", "miou", "agreement", "a_plugin_s_long_metric_name")
    return [made_up(f"net-{name}", 1.5, accuracy__data=scored(0.987654, metric=name)) for name in names]


def test_each_task_s_score_is_named_in_one_column(show):
    scores = show(many_tasks(), 1280).locator('#all td[data-h="Score"]')
    assert scores.count() == len(set(scores.locator(".metric").all_inner_texts())) == 7


@pytest.mark.parametrize("width", [320, 1030, 1280])
@pytest.mark.parametrize(
    "results",
    [lambda: [real("alexnet")], twelve, many_tasks, lambda: STORED, lambda: many_results(500)],
    ids=["1", "12", "tasks", "stored", "500"],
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
