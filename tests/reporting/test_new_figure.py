"""A new figure takes one row in the table. Here that row is all that is added."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from bench.results.store import save_result
from tests.support.made_up import made_up

pytestmark = pytest.mark.slow

PROGRAM = Path(__file__).with_name("with_a_new_figure.py")
COMMANDS = {
    "goal": "pick new --by gpu-clock",
    "limit": "pick new --by latency --min-gpu-clock 1100MHz",
    "task": "pick mixed --by gpu-clock",
    "compare": "compare base new --on gpu-clock --fail-on-regression",
    "history": "history base new --on gpu-clock",
    "tune": "tune --help",
    **{name: f"report new -o new.{name}" for name in ("html", "md", "csv", "json")},
    **{f"plain {name}": f"report plain -o plain.{name}" for name in ("html", "md", "csv")},
    "tradeoff": "plot new --kind tradeoff --against gpu-clock -o tradeoff.svg",
    "over time": "plot base new --kind history --on gpu-clock -o history.svg",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("figure")
    for name, results in {
        "base": [made_up("low", 2, 80, telemetry__gpu_clock_mhz=1250)],
        "new": [
            made_up("low", 2, 80, day=1, telemetry__gpu_clock_mhz=1000),
            made_up("high", 4, 70, telemetry__gpu_clock_mhz=2000),
            made_up("middle", 3, 75, telemetry__gpu_clock_mhz=1200),
            made_up("lacking", 1, 60, telemetry=None),
        ],
        "mixed": [
            made_up("a", 1),
            made_up("b", 1),
            made_up("detector", 9, accuracy__task="detection", telemetry__gpu_clock_mhz=1000),
        ],
        "plain": [made_up("lacking", 1, 60)],
    }.items():
        for result in results:
            save_result(result, folder / name)
    command = ["env", f"XDG_CACHE_HOME={folder}", f"XDG_DATA_HOME={folder}", sys.executable, PROGRAM]
    subprocess.run([*command, *COMMANDS.values()], cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def said(folder):
    found = json.loads((folder / "said.json").read_text())
    return found | {name: found[line][1] for name, line in COMMANDS.items()}


def test_pick_takes_it_as_a_goal_and_as_a_limit(said):
    assert said["goal"].startswith("Best for classification, by clock speed:\n  high")
    assert "its clock speed was not measured" in said["goal"]
    assert "with clock speed at least 1100 MHz:\n  middle" in said["limit"] and said["keyword"] == "middle"
    assert "its clock speed of 1,000 MHz is under the limit of 1100 MHz" in said["limit"]


def test_pick_ranks_the_task_that_has_it(said):
    assert said["task"].startswith("Best for detection, by clock speed")


def test_the_gate_and_history_follow_it(said):
    assert said[COMMANDS["compare"]][0] == 1 and "its clock speed is 20.0% lower" in said["compare"]
    assert "1,250 -> 1,000 MHz (-20.0%, slower)" in said["history"]


def test_tune_takes_it_as_a_goal(said):
    assert ", gpu-clock." in " ".join(said["tune"].split()).replace("- ", "-") and said["gain"] == 2


def test_the_terminal_has_a_column_for_it_only_where_a_result_has_it(said):
    assert "Clock MHz" in said["new table"] and "2,000" in said["new table"]
    assert "Items/s" in said["plain table"] and "MHz" not in said["plain table"]


def test_every_report_has_it_only_where_a_result_has_it(folder):
    page, markdown = ((folder / f"new.{suffix}").read_text() for suffix in ("html", "md"))
    assert '<td data-h="Clock MHz" data-v="2000">2,000</td>' in page and '<section id="gpu-clock">' in page
    assert "| Clock MHz |" in markdown and "| 2,000 MHz: high" in markdown
    rows = csv.DictReader((folder / "new.csv").read_text().splitlines())
    assert {row["telemetry_gpu_clock_mhz"] for row in rows} == {"", "1000.0", "1200.0", "2000.0"}
    document = json.loads((folder / "new.json").read_text())
    assert document["results"][document["best"][0]["gpu-clock"]]["workload"]["name"] == "high"
    for suffix in ("html", "md", "csv"):
        assert "mhz" not in (folder / f"plain.{suffix}").read_text().lower()


def test_plots_draw_it(folder):
    assert "Clock speed under load (MHz, log scale)" in (folder / "tradeoff.svg").read_text()
    assert "Clock speed (MHz) over time" in (folder / "history.svg").read_text()


def test_the_page_s_picker_takes_it_as_a_goal_and_as_a_limit(folder, chromium_path):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium_path).new_page(offline=True)
        page.goto((folder / "new.html").as_uri())
        page.locator("#pick [name=by]").select_option("gpu-clock")
        assert page.locator("#pick h3").inner_text().startswith("high")
        page.locator("#pick [name=by]").select_option("latency")
        page.get_by_label("Min clock speed, MHz").fill("1100")
        assert page.locator("#pick h3").inner_text().startswith("middle")
