from dataclasses import replace
from html.parser import HTMLParser

import pytest

import bench
from bench.results.schema import Accuracy, Timing
from tests.support.helpers import ROOT


class Page(HTMLParser):
    def __init__(self, results):
        super().__init__()
        self.tags, self.addresses, self.text, self.chart_text, self._in_chart = [], [], [], [], False
        self.feed(bench.report(results).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.addresses += [value for name, value in attributes if name.endswith(("src", "href"))]
        self._in_chart |= tag == "svg"

    def handle_endtag(self, tag):
        self._in_chart &= tag != "svg"

    def handle_data(self, data):
        (self.chart_text if self._in_chart else self.text).append(data.strip())


@pytest.fixture
def result():
    return next(r for r in bench.load_results(ROOT / "results") if r.device.name == "h100")


def test_the_page_needs_nothing_else_and_shows_every_result():
    results = bench.load_results(ROOT / "results")
    page = Page(ROOT / "results")
    assert all(address.startswith(("#", "data:")) for address in page.addresses)
    assert "script" not in page.tags
    assert page.tags.count("tbody") == len(results) == page.text.count("pass")
    assert page.tags.count("svg") == 2 * len({r.device.name for r in results}) + 2


@pytest.mark.parametrize("name", ["<script>x</script>", "$x_1$", "{{ 7 }}", "网络 & co"])
def test_names_stay_text(result, name):
    page = Page([replace(result, workload=replace(result.workload, name=name), warnings=[name])])
    assert "script" not in page.tags
    assert name in page.text and name in page.chart_text


def test_a_failed_cell_shows_its_reason_and_hides_the_older_figure(result):
    failed = replace(
        result, created="2999", status="failed", reason="wrong", timing=Timing(), accuracy=Accuracy("fail")
    )
    page = Page([result, failed])
    assert "wrong" in page.text and "fail" in page.text
    assert not any(result.precision in label for label in page.chart_text)


def test_one_name_on_other_hardware_is_kept_apart(result):
    page = Page([result, replace(result, device=replace(result.device, hardware="Other GPU"))])
    assert page.tags.count("table") == 2
