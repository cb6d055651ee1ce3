import csv
import json

import pytest
from markdown_it import MarkdownIt

import bench
from tests.support.helpers import STORED, write
from tests.support.results import AWKWARD_NAMES, named_everywhere, real, stored


def rows(results):
    with bench.report(results, "out.CSV").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_csv_has_every_result_unrounded():
    found = rows(STORED)
    assert sorted(float(row["median_ms"]) for row in found) == sorted(r.timing.median_ms for r in stored())
    assert [row["newest"] for row in rows(STORED / "h100/repeats")].count("1") == 2


def test_csv_has_shapes_and_intervals_and_no_published_score_for_int8():
    scored = real("resnet50-timm", "cpu", "int8")
    eighth, row = rows([real("alexnet", "cpu", "int8"), scored])
    assert (row["input_shapes"], row["data"], eighth["published_top1"]) == (
        "data=1x3x224x224",
        "imagenet-500",
        "",
    )
    assert [float(row["top1_low"]), float(row["top1_high"])] == scored.metrics["top1"].interval
    assert [float(row[f"interval_{end}_ms"]) for end in ("low", "high")] == scored.timing.interval_ms


@pytest.mark.parametrize("name", [*AWKWARD_NAMES, "@SUM(1)", "\t-1", "a,b;\n=c"])
def test_csv_holds_no_formula(name):
    found = rows(named_everywhere(name))
    assert {row["device"].removeprefix("'") for row in found} == {name}
    assert not any(value.lstrip().startswith(tuple("=+-@")) for row in found for value in row.values())


@pytest.mark.parametrize("name", [*AWKWARD_NAMES, "a|b *c* `d` [e](f)"])
def test_markdown_keeps_names_as_text(name):
    text = bench.report(named_everywhere(name), "out.md").read_text(encoding="utf-8")
    blocks = MarkdownIt("commonmark").enable("table").parse(text)
    inline = [child for block in blocks for child in block.children or ()]
    assert {child.type for child in inline} <= {"text", "strong_open", "strong_close"}
    assert name in [child.content for child in inline]
    assert [block.type for block in blocks].count("table_open") == 4


def test_json_has_the_answers_and_reads_back():
    path = bench.report(STORED / "h100/warm", "out.json")
    found = json.loads(path.read_text())
    assert found["results"][found["best"][0]["latency"]]["workload"]["name"] == "squeezenet1.0"
    assert found["workloads"][0]["gains"]["speed"] == pytest.approx(1.52, abs=0.01)
    assert bench.load_results(bench.report(path, "again.json")) == stored("h100/warm")


def test_a_result_or_a_template_is_never_overwritten():
    for name, options in (("result.json", {}), ("mine.html", {"template": "mine.html"})):
        path = write('{"schema": 1}', name)
        with pytest.raises(bench.BenchError, match="would be lost"):
            bench.report([real("alexnet")], path, **options)
        assert path.read_text() == '{"schema": 1}'
