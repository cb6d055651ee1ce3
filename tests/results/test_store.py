import json
import subprocess
from dataclasses import replace
from pathlib import Path

import jsonschema
import pytest

import bench
from bench.results.store import DEFAULT_FOLDER, save_result
from tests.support.helpers import ROOT, STORED, TINY, cli, write
from tests.support.results import real, stored


@pytest.fixture
def result():
    found = replace(real("alexnet"))
    save_result(found, Path("results"))
    return found


@pytest.mark.slow
def test_a_new_result_comes_back_as_it_was_is_never_overwritten_and_fits_the_schema():
    (result,) = bench.run(write(TINY), devices="cpu")
    save_result(result, Path("results"))
    assert bench.load_results("results") == [result, result]
    jsonschema.validate(result.to_dict(), json.loads((ROOT / "docs/result.schema.json").read_text()))


def test_any_name_stays_in_the_folder(result):
    odd = replace(result, workload=replace(result.workload, name="../[\n 1, 2]/é" * 40))
    assert save_result(odd, Path("odd")).parent == Path("odd")
    assert bench.load_results("odd") == [odd]


def test_the_list_that_run_prints_can_be_read(result):
    assert bench.load_results(write(json.dumps([result.to_dict()]), "printed.json")) == [result]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"schema": 1,', "not valid JSON"),
        ('{"schema": 99}', "newer"),
        ('{"schema": 1}', "missing"),
        ("3", "not a"),
    ],
)
def test_a_bad_file_is_skipped_in_a_folder_and_refused_alone(result, text, cause):
    path = write(text, "results/bad.json")
    with pytest.warns(UserWarning, match=f"bad.json.*{cause}"):
        assert bench.load_results("results") == [result]
    with pytest.raises(bench.BenchError, match=cause):
        bench.load_results(path)


def test_the_stored_results_open_whole():
    files = sorted((STORED).rglob("*.json"))
    assert files
    for file in files:
        assert bench.load_results(file)[0].to_dict() == json.loads(file.read_text())


@pytest.mark.slow
def test_the_published_schema_is_current_and_holds_for_results(result):
    published = json.loads((ROOT / "docs/result.schema.json").read_text())

    def fields(schema):
        return {name: list(part["properties"]) for name, part in ({"": schema} | schema["$defs"]).items()}

    assert fields(published) == fields(json.loads(cli("schema").stdout)), "Run `make sample`."
    validator = jsonschema.Draft202012Validator(published)
    for found in stored():
        validator.validate(found.to_dict())
    assert not validator.is_valid(result.to_dict() | {"batch": 0})


def test_a_clone_s_default_folder_holds_only_its_readme_and_keeps_runs_out_of_git():
    git = ["git", "-C", ROOT]
    assert subprocess.check_output([*git, "ls-files", DEFAULT_FOLDER]) == b"results/README.md\n"
    assert subprocess.run([*git, "check-ignore", "-q", DEFAULT_FOLDER / "run.json"]).returncode == 0
