"""The page in real Chromium."""

import re
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

import bench
from bench.results.cells import cells_of
from bench.results.schema import Metric, Quantization
from benchmarks.reporting import many_results
from tests.support.helpers import STORED
from tests.support.made_up import in_a_pipeline, made_up, over_a_range, scored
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


@pytest.fixture(scope="module")
def report_of(tmp_path_factory):
    """Writes the report of some folders once, for all the tests that open it."""
    return cache(lambda *folders: bench.report(folders, tmp_path_factory.mktemp("page") / "report.html"))


@pytest.fixture
def show(browser, report_of):
    """Opens a report, which may then ask for nothing but itself and log nothing."""
    pages, noise = [], []

    def open_report(results, width=1280, height=800, **options):
        sources = [results] if isinstance(results, Path) else results
        file = report_of(*sources) if isinstance(sources[0], Path) else bench.report(sources)
        address = file.resolve().as_uri()
        page = browser.new_page(viewport={"width": width, "height": height}, offline=True, **options)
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


QUESTIONS = [
    {},
    {"by": "latency"},
    {"by": "throughput", "max_latency": 1},
    {"by": "energy", "min_score": 90},
    {"max_latency": 0.29},
    {"max_latency": 0.05, "min_score": 66},
    {"min_score": 65, "device": "h100"},
    {"max_memory": 50, "min_throughput": 1000},
    {"max_energy": 30},
    {"max_drop": 0.3},
    {"max_latency": 0.3, "max_drop": 0},
]


def test_the_controls_give_the_command_s_answer(show):
    folders = [STORED / "h100", STORED / "h200", STORED / "cpu"]
    assert_picks_alike(show(folders), bench.load_results(folders), QUESTIONS)


def with_pipelines():
    quick, slow = made_up("quick", 1, 70), made_up("slow", 4, 80)
    pipelines = [in_a_pipeline(quick, 20), in_a_pipeline(slow, 3), in_a_pipeline(made_up("other", 2, 75), 9)]
    whole = in_a_pipeline(
        made_up("app", 0.1), 30, workload__format="application", accuracy__task="classification"
    )
    return [
        quick,
        slow,
        made_up("plain", 0.5, 60),
        *pipelines,
        whole,
        *over_a_range("wide", {1: 2, 8: 3, 32: 9}),
    ]


def test_the_controls_keep_pipelines_and_engines_apart_as_the_command_does(show):
    questions = [{}, {"by": "latency"}, {"by": "pipeline"}, {"by": "overlapped"}, {"max_pipeline": 15}]
    questions += [{"max_pipeline": 1}, {"max_latency": 3}, {"max_latency": 3, "by": "pipeline"}]
    page = show(with_pipelines())
    assert_picks_alike(page, with_pipelines(), questions)
    assert page.evaluate(MISPLACED) == []


def test_the_controls_weigh_a_range_s_score_as_the_command_does(show):
    data = replace(scored(90), largest_sizes={"length": 100})
    shared = {"engine__ranges": {"length": [16, 128, 512]}, "accuracy__data": data}
    results = [made_up("net", size, workload__dims={"length": size}, **shared) for size in (16, 128, 512)]
    assert_picks_alike(show(results), results, [{}, {"min_score": 85}])


def assert_picks_alike(page, results, questions):
    for question in questions:
        found = bench.pick(results, **question).decision
        page.locator("#pick form button").click()
        for name, value in question.items():
            control = page.locator(f"#pick [name={name.split('_')[-1]}]")
            (control.select_option if isinstance(value, str) else control.fill)(str(value))
        ties, losers = (
            page.locator(f"#pick {part}").all_text_contents() for part in (".ties a", ".losers li")
        )
        assert page.locator("#pick h3").inner_text() == (found.best.name if found.best else "Nothing fits"), (
            question
        )
        assert ties == [tie.name for tie in found.ties], question
        assert losers == [f"{loser.name}: {why}" for loser, why in found.losers], question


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


@pytest.mark.parametrize(
    "results",
    [lambda: [real("alexnet")], twelve, many_tasks, lambda: STORED, lambda: many_results(500)],
    ids=["1", "12", "tasks", "stored", "500"],
)
def test_no_label_is_cut_or_overlaps(show, results):
    page = show(results(), 1280)
    for width in (1280, 1030, 320):
        page.set_viewport_size({"width": width, "height": 800})
        if width == 320:  # the script folds a phone's page as it loads
            page.reload()
        assert page.evaluate(MISPLACED) == [], width


def test_the_page_is_dark_on_a_dark_screen_and_whole_on_white_paper(show):
    page = show(STORED, 720, color_scheme="dark")
    paper = "getComputedStyle(document.body).backgroundColor"
    assert page.evaluate(paper) == "rgb(20, 24, 29)"
    page.emulate_media(media="print")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert page.evaluate(paper) == "rgb(255, 255, 255)" and page.locator("details:not([open])").count() == 0
    assert page.evaluate(MISPLACED) == []


@pytest.mark.parametrize(("width", "height"), [(390, 720), (1024, 768)])
def test_the_fastest_of_each_task_starts_on_the_first_screen_and_is_in_the_menu(show, width, height):
    page = show(STORED, width, height)
    card = page.locator("#fastest article").first
    assert {"classification", "segmentation", "embedding"} <= set(card.locator("h4").all_inner_texts())
    assert "0.0761 ms" in card.inner_text()
    box = card.locator("dd a").first.bounding_box()
    assert box["y"] + box["height"] < height and page.locator('nav a[href="#fastest"]').is_visible()
    page.get_by_role("button", name="Show hardware, throughput and energy").click()
    assert "83,345 items/s" in card.inner_text()


def test_nothing_fits_always_comes_with_a_reason(show):
    page = show(STORED)
    counts = [page.locator(f"#pick [name={name}] option").count() for name in ("contest", "device")]
    empty = 0
    for group, device in product(*map(range, counts)):
        page.locator("#pick [name=contest]").select_option(index=group)
        page.locator("#pick [name=device]").select_option(index=device)
        if "Nothing fits" in (text := page.locator("#pick article").inner_text()):
            empty += 1
            assert re.search("No such network was measured|is left out: |nearest miss", text)
    assert empty > 10


def test_limits_are_read_restated_kept_and_reset(show):
    page = show([made_up("a", 0.3004, mb=5), made_up("b", 2)])
    answer, latency = page.locator("#pick article"), page.locator("#pick [name=latency]")
    for typed, said in {
        "0.3": "0.3004 ms is over the limit of 0.3 ms",
        "-1": "Give a number of 0 or more",
        "1,000": "could be 1000 or 1.000",
        "soon": "Give a number",
        "0,5": "with latency at most 0.5 ms",
    }.items():
        latency.fill(typed)
        assert said in answer.inner_text()
    page.locator("#pick [name=memory]").fill("9")
    page.locator("#pick [name=by]").select_option("throughput")
    page.reload()
    assert "by throughput, with latency at most 0.5 ms and memory at most 9 MB" in answer.inner_text()
    assert "1 cell with no figure for memory" in answer.inner_text()
    assert page.locator('#all td[data-h="Memory"]').all_inner_texts() == ["5.00 MB"]
    page.get_by_role("button", name="Reset").click()
    page.reload()
    assert latency.input_value() == "" and "at most" not in answer.inner_text()


@pytest.mark.parametrize("has_scripts", [True, False])
def test_a_published_score_names_its_source_and_leads_to_no_row(show, has_scripts):
    page = show(
        [made_up("a", 1, published=80), made_up("b", 2, published=70)], java_script_enabled=has_scripts
    )
    assert "published by a paper" in page.locator("#pick article").inner_text()
    assert page.locator("#pick dd").first.inner_text() == "80.0%"
    assert page.locator("#pick dd").first.locator("a").count() == 0


def test_unlike_conditions_are_marked_on_their_cells_and_follow_the_filter(show):
    page = show(STORED)
    table, note = page.locator("#matrix table").first, page.locator("#matrix .usual").first
    assert table.locator("td .unlike", has_text="Effort: ").count() and note.locator("li:visible").count() > 2
    page.locator("#matrix input").first.fill("ResNet-50 1024")
    assert table.locator("tbody:visible").count() and note.locator("li:visible").count() <= 1


def test_no_name_in_a_scatter_plot_lies_on_under_or_over_a_mark(show):
    crowded = """() => [...document.querySelectorAll("#accuracy .plot")].flatMap((plot) => {
      plot.closest("details")?.setAttribute("open", "");
      const marks = [...plot.querySelectorAll(".mark")].map((mark) => mark.getBBox());
      return [...plot.querySelectorAll(".name")].filter((name) => {
        const a = name.getBBox();
        return marks.some((b) => a.x < b.x + b.width && b.x < a.x + a.width
          && a.y < b.y + b.height + 9 && b.y - 9 < a.y + a.height);
      }).map((name) => name.textContent);
    })"""
    page = show(STORED)
    assert page.locator("#accuracy .name").count() > 30 and page.evaluate(crowded) == []


def with_objections():
    loss = Metric(70, [69, 71], reference=80, change=-10, change_interval=[-11, -9])
    failure = changed(
        made_up("overflows", 1, 10), status="failed", reason="it has NaN", accuracy__verdict="fail"
    )
    noise = Quantization("percentile", "seeded", None, 4, "0" * 64, 9, [])
    return [
        made_up("sound", 9, 80),
        made_up("random", 8, workload__weights="seeded"),
        made_up("lossy", 2, precision="int8", accuracy__data=replace(scored(0), metrics={"top1": loss})),
        made_up("blind", 1, precision="int8", quantization=noise),
        failure,
        made_up("overflows", 1, day=1),
        failed(made_up("broken", 1), "its logits are off"),
    ]


@pytest.mark.parametrize("width", [320, 1030])
def test_a_failed_cell_and_engines_with_objections_are_shown_and_never_ranked(show, width):
    page = show(with_objections(), width)
    unranked, answer = page.locator("#unranked").inner_text(), page.locator("#pick article")
    assert all(
        said in unranked for said in ("logits are off", "loses 12.5%", "no real data", "not passed there")
    )
    assert page.locator("#fastest dd").first.inner_text().startswith("8.00 ms random")
    page.locator("#pick [name=by]").select_option("latency")
    assert "random" in answer.inner_text() and "bench run random --weights FILE" in answer.inner_text()
    assert "leaves out 1 engine" in answer.inner_text()
    for name, limit in (("drop", "15"), ("score", "60")):
        page.locator(f"#pick [name={name}]").fill(limit)
        assert page.locator("#pick h3").inner_text().startswith("lossy")
        page.locator(f"#pick [name={name}]").fill("")
    assert page.locator("#all .objection").count() == 3 and page.evaluate(MISPLACED) == []


def test_each_size_has_its_own_answer_on_the_page_too(show):
    shapes = {
        size: {"workload__dims": {"sequence": size}, "workload__inputs": {"x": [1, size]}}
        for size in (8, 128)
    }
    page = show([made_up("net", size, **own) for size, own in shapes.items()])
    assert (
        "sequence=128" in page.locator("#pick h3").inner_text() and page.locator("#fastest h4").count() == 2
    )
    assert page.locator("#pick .size").inner_text().startswith("At sequence=8: net")
    page.locator("#pick [name=size]").select_option("sequence=8")
    assert "sequence=8" in page.locator("#pick h3").inner_text()
