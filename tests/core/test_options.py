"""A build option is declared once, and all else follows from that."""

import inspect
import shlex
from dataclasses import dataclass, replace

import pytest
import typer
from hypothesis import given
from hypothesis import strategies as st

import bench
from bench.cli import app
from bench.cli.groups import flags_of, taking
from bench.core.declaring import declared, from_keywords, option
from bench.core.options import EFFORTS, BuildOptions
from bench.devices.config import find_device
from bench.devices.connection import recipe_for
from bench.running.plan import plan_cells
from bench.running.request import GROUPS, Request
from tests.support.helpers import TINY, load


@dataclass(frozen=True)
class WithOneMore(BuildOptions):
    workspace_mb: int | None = option(None, "--workspace", "MB", "Scratch memory.", kind=int)


def cell_with(options):
    (cell,) = plan_cells(load(TINY), [find_device("cpu")], Request(precisions=("fp16",), build=options))
    return cell


def parsed(words):
    heard, command = [], typer.Typer()
    command.command()(taking(flags_of(WithOneMore))(lambda **keywords: heard.append(keywords)))
    command(words, standalone_mode=False)
    return from_keywords(WithOneMore, heard[0])


@pytest.mark.parametrize("group", GROUPS)
def test_each_option_is_a_flag_and_a_keyword_of_run(group):
    flags = {flag for one in typer.main.get_command(app).commands["run"].params for flag in one.opts}
    for keyword, _, flag in declared(group):
        assert flag.name in flags and keyword in inspect.signature(bench.run).parameters


def test_an_unknown_keyword_is_refused():
    with pytest.raises(TypeError, match="efort"):
        bench.run("alexnet", efort="quick")


@pytest.mark.parametrize("change", [{"effort": "max"}, {"keep_fp32": ("fc",)}, {"workspace_mb": 64}])
def test_each_option_reaches_the_backend_the_cache_key_resume_and_the_command(change):
    plain, changed = cell_with(WithOneMore()), cell_with(WithOneMore(**change))
    recipes = [recipe_for("graph", cell.options, [], "tiny") for cell in (plain, changed)]
    assert change.items() <= recipes[1].items()
    assert recipes[0]["options_sha256"] != recipes[1]["options_sha256"]
    assert plain.sha256 != changed.sha256
    added = shlex.split(changed.command)[len(shlex.split(plain.command)) :]
    assert parsed(added) == WithOneMore(**change)


def test_declaring_an_option_changes_no_hash_until_it_is_given():
    assert cell_with(WithOneMore()).sha256 == cell_with(BuildOptions()).sha256
    assert WithOneMore().sha256 == BuildOptions().sha256
    assert WithOneMore(workspace_mb=64).further == {"workspace_mb": 64}


@given(
    st.builds(
        WithOneMore,
        keep_fp32=st.lists(st.text("ab*/ ,", min_size=1), unique=True, max_size=3).map(tuple),
        effort=st.sampled_from(EFFORTS),
        workspace_mb=st.none() | st.integers(0, 9999),
    )
)
def test_the_recorded_flags_give_the_same_options_again(options):
    assert parsed(options.flags) == options
    assert replace(options, keep_fp32=options.keep_fp32[::-1]).sha256 == options.sha256
