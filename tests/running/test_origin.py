import subprocess

import pytest

import bench
from tests.support.helpers import TINY, cli, write


def git(*arguments):
    identity = ("-c", "user.name=Test", "-c", "user.email=test@example.invalid")
    return subprocess.run(["git", *identity, *arguments], check=True, capture_output=True, text=True).stdout


def origin(**options):
    (result,) = bench.run("net.prototxt", devices="cpu", **options)
    assert result == bench.load_results()[-1]
    return result.label, result.commit, result.has_uncommitted_changes


@pytest.mark.slow
def test_a_result_has_its_label_and_the_commit_of_the_working_folder():
    write(TINY)
    assert origin() == (None, None, None)
    git("init")
    assert origin(label="no commit yet") == ("no commit yet", None, None)
    git("add", "net.prototxt")
    git("commit", "-m", "Add a net")
    commit = git("rev-parse", "HEAD").strip()
    assert origin() == (None, commit, False)
    write(TINY + "\n")
    assert origin() == (None, commit, True)


@pytest.mark.slow
def test_a_label_is_typed_and_needs_no_git(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert cli("run", write(TINY), "--device", "cpu", "--label", "driver 580").returncode == 0
    assert bench.load_results()[0].label == "driver 580"


def test_a_long_label_is_refused():
    with pytest.raises(bench.BenchError, match="at most 200 characters"):
        bench.run("alexnet", label="x" * 201)
