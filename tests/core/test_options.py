"""An option is declared once, and all else follows from that."""

import inspect
import shlex
from dataclasses import replace

import pytest
import typer
from hypothesis import given
from hypothesis import strategies as st
from pydantic.dataclasses import dataclass

import bench
from bench.cli import app
from bench.cli.options import taking
from bench.core.options import EFFORTS, BuildOptions, LoadOptions, option
from bench.devices.config import find_device
from bench.devices.connection import spec_for
from bench.running.plan import plan_cells
from bench.study.model import Study
from bench.workloads.loading import load_all
from tests.support.helpers import TINY, load, write


@dataclass(frozen=True)
class WithOneMore(BuildOptions):
    workspace_mb: int | None = option(None, "--workspace", "MB", "Scratch memory.", kind=int)


@dataclass(frozen=True)
class WithAnAdapter(LoadOptions):
    adapter: str | None = option(None, "--adapter", "NAME", "An adapter to merge.")


def cell_with(options):
    (cell,) = plan_cells(load(TINY), [find_device("cpu")], Study(precisions=("fp16",), build=options))
    return cell


def parsed(words, kind=WithOneMore):
    heard, command = [], typer.Typer()
    command.command()(taking(kind.declared())(lambda **keywords: heard.append(keywords)))
    command(words, standalone_mode=False)
    return kind.of(heard[0])


def test_each_option_is_a_flag_and_a_keyword_of_run():
    flags = {flag for one in typer.main.get_command(app).commands["run"].params for flag in one.opts}
    assert Study.declared().keys() <= inspect.signature(bench.run).parameters.keys()
    assert {own.flag for own in Study.declared(without=("precisions", "preprocessing")).values()} <= flags


@pytest.mark.parametrize("function", ["load_workload", "run", "tune", "diagnose", "export", "calibrate"])
def test_each_function_that_loads_takes_every_loading_option(function):
    assert LoadOptions.declared().keys() <= inspect.signature(getattr(bench, function)).parameters.keys()


def test_an_unknown_keyword_is_refused():
    with pytest.raises(TypeError, match="efort"):
        bench.run("alexnet", efort="quick")


@pytest.mark.parametrize("change", [{"effort": "max"}, {"keep_fp32": ("fc",)}, {"workspace_mb": 64}])
def test_each_option_reaches_the_backend_the_cache_key_resume_and_the_command(change):
    plain, changed = cell_with(WithOneMore()), cell_with(WithOneMore(**change))
    recipes = [spec_for("graph", cell.options, [], "tiny") for cell in (plain, changed)]
    assert change.items() <= recipes[1].items()
    assert recipes[0]["options_sha256"] != recipes[1]["options_sha256"]
    assert plain.sha256 != changed.sha256
    added = shlex.split(changed.command)[len(shlex.split(plain.command)) :]
    assert parsed(added) == WithOneMore(**change)


def test_declaring_an_option_changes_no_hash_until_it_is_given():
    assert cell_with(WithOneMore()).sha256 == cell_with(BuildOptions()).sha256
    assert WithOneMore().sha256 == BuildOptions().sha256
    assert WithOneMore(workspace_mb=64).further == {"workspace_mb": 64}


def test_a_new_loading_option_reaches_the_frontend_the_hashes_and_the_command():
    options = [LoadOptions(), WithAnAdapter(), parsed(["--adapter", "small"], WithAnAdapter)]
    before, unused, used = (load_all([write(TINY)], own, None)[0] for own in options)
    assert used.source.loading.adapter == "small" and used.arguments[1:] == ("--adapter", "small")
    assert before.sha256 == unused.sha256 != used.sha256
    assert before.net_sha256 == unused.net_sha256 != used.net_sha256


def test_an_option_that_a_loaded_workload_would_ignore_is_refused():
    with pytest.raises(bench.BenchError, match="Give the outputs to load_workload"):
        bench.run(load(TINY), outputs="conv")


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


JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
)


@given(st.sampled_from(list(Study.declared())), JUNK)
def test_any_value_is_refused_in_plain_words_or_gives_the_same_study_again(keyword, value):
    try:
        study = Study.of({keyword: value})
    except bench.BenchError as error:
        assert "pydantic" not in str(error) and str(error).endswith(".")
    else:
        assert repr(Study.of(study.keywords)) == repr(study)
