"""The manual's links, commands and tutorial."""

import re

import pytest
import typer

from bench.cli import app
from tests.support.helpers import ROOT, cli, write

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_commands_have_their_flags(page):
    text = page.read_text()
    for name, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", text):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{name}#{anchor}"
    commands = typer.main.get_command(app).commands
    for name, rest in re.findall(r"^(?:\$ )?bench ([a-z-]+) ([^#;\n]*)", text, re.MULTILINE):
        family = [commands[name], *getattr(commands[name], "commands", {}).values()]
        known = {flag for command in family for option in command.params for flag in option.opts}
        assert set(re.findall(r"(?<= )--[\w-]+", f" {rest}")) <= known, f"bench {name} {rest}"


def test_the_readme_lists_every_page():
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[1:])


@pytest.mark.slow
def test_the_tutorial_s_own_network_runs_and_is_compared():
    text = (ROOT / "docs/tutorial.md").read_text()
    definition = re.search(r"```protobuf\n(.*?)```", text, re.DOTALL)[1]
    first, second, compare = re.findall(r"^\$ bench (.*(?:before|after).*)", text, re.MULTILINE)
    for command, width in ((first, 32), (second, 64)):
        write(definition.replace("num_output: 32", f"num_output: {width}"), "tiny.prototxt")
        assert cli(*command.split()).returncode == 0
    said = "differs: MACs: 297 M -> 594 M"
    assert said in text and said in cli(*compare.split()).stdout


@pytest.mark.slow
def test_the_readme_s_answer_is_what_its_results_give():
    answer = cli("pick", ROOT / "benchmarks/choice", "--max-latency", "50").stdout.split("\n\n")[0]
    assert answer.count("\n") == 2 and f"$ bench pick --max-latency 50\n{answer}" in PAGES[0].read_text()
