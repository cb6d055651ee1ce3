"""A model on the Hugging Face hub can be pinned, and all its files then come from one commit."""

import json
from pathlib import Path

import pytest

import bench
from bench.frontends import hub as downloads
from bench.frontends.base import Source
from bench.frontends.torch.frontend import TorchFrontend
from tests.support.helpers import write
from tests.support.modules import saved_bert

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def cache(torch, monkeypatch):
    """Returns a function that makes a repository in the hub's own cache, which is then used offline."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("cache").resolve()))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(downloads, "_COMMITS", {})

    def repository(name):
        folder = Path("cache", "models--" + name.replace("/", "--"))
        write(NEW, folder / "refs/main")
        write(OLD, folder / "refs/v1")
        return folder / "snapshots" / OLD, folder / "snapshots" / NEW

    return repository


@pytest.fixture
def bert(cache):
    old, new = cache("some/bert")
    saved_bert(old, id2label={0: "No", 1: "Yes"})
    saved_bert(new)


def test_a_pin_replaces_an_earlier_one():
    assert downloads.pinned("hf:some/bert", OLD) == f"hf:some/bert@{OLD}"
    assert downloads.pinned("hf:some/bert@refs/pr/1", OLD) == f"hf:some/bert@{OLD}"
    assert downloads.pinned("timm:resnet18.a1_in1k@v1", OLD) == f"timm:resnet18.a1_in1k@{OLD}"
    assert downloads.revision_of("imagenet") is None and downloads.revision_of("hf:.") is None


def test_a_pin_chooses_the_files_and_changes_neither_name_nor_hash(bert):
    plain, same, tagged = (
        bench.load_workload(f"hf:some/bert{pin}", "trained") for pin in ("", f"@{NEW}", "@v1")
    )
    assert [one.frontend.revision for one in (plain, same, tagged)] == [NEW, NEW, OLD]
    assert plain.name == same.name == tagged.name == "hf:some/bert"
    assert plain.frontend.fingerprint() == same.frontend.fingerprint() != tagged.frontend.fingerprint()
    assert len(tagged.card.labels) == tagged.frontend.network.module.classifier.out_features == 2
    assert downloads.revision_of("hf:some/bert@v1") == OLD
    assert bench.load_workload(f"cache/models--some--bert/snapshots/{OLD}").frontend.revision is None


def test_a_branch_that_moves_meanwhile_mixes_no_files(bert):
    first = downloads.folder_of("some/bert", "config.json")
    write(OLD, "cache/models--some--bert/refs/main")
    assert downloads.folder_with_weights("some/bert") == first
    assert downloads.revision_of("hf:some/bert") == NEW


def test_a_package_s_weights_can_be_pinned(bert):
    config = json.loads(Path(f"cache/models--some--bert/snapshots/{OLD}/config.json").read_text())
    definition = Path(write(json.dumps(config), "own/config.json"))
    source = Source(definition, is_trained=True, published_at="hf:some/bert", revision="v1")
    assert TorchFrontend(source).revision == OLD


def test_timm_s_weights_can_be_pinned(torch, cache):
    import timm
    from safetensors.torch import save_file

    state = timm.create_model("test_resnet").state_dict()
    for bias, folder in enumerate(cache("timm/test_resnet.r160_in1k")):
        folder.mkdir(parents=True)
        save_file(state | {"fc.bias": torch.full((1000,), float(bias))}, folder / "model.safetensors")
    for pin, commit, bias in (("", NEW, 1), ("@v1", OLD, 0)):
        workload = bench.load_workload(f"timm:test_resnet{pin}", "trained")
        assert (workload.name, workload.frontend.revision) == ("timm:test_resnet", commit)
        assert workload.frontend.network.module.fc.bias[0] == bias


def test_an_unknown_revision_is_named(bert, monkeypatch):
    from huggingface_hub.errors import RevisionNotFoundError

    with pytest.raises(bench.BenchError, match=r"some/bert@v9: it cannot be downloaded .* the revision"):
        bench.load_workload("hf:some/bert@v9")

    def snapshot_download(*arguments, **options):
        raise RevisionNotFoundError.__new__(RevisionNotFoundError)

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    with pytest.raises(bench.BenchError, match='hf:some/bert has no revision "v9"'):
        bench.load_workload("hf:some/bert@v9")


def test_a_result_and_a_saved_study_keep_to_the_commit_after_the_branch_moves(bert, monkeypatch):
    write('definition = "config.json"\n[weights]\nurl = "hf:some/bert"\n', "own/workload.toml")
    write(Path(f"cache/models--some--bert/snapshots/{NEW}/config.json").read_text(), "own/config.json")
    before = bench.run(["hf:some/bert", "own"], weights="trained", devices="cpu", save_study="studies/s.toml")
    assert [result.workload.revision for result in bench.load_results("results")] == [NEW, NEW]
    assert f"hf:some/bert@{NEW} " in before[0].command and f"own@{NEW} " in before[1].command
    write(OLD, "cache/models--some--bert/refs/main")
    monkeypatch.setattr(downloads, "_COMMITS", {})
    assert bench.run("studies/s.toml", resume=True) == before
    assert bench.load_workload("hf:some/bert").frontend.revision == OLD


def test_a_pin_on_a_package_that_takes_nothing_from_the_hub_is_refused():
    with pytest.raises(bench.BenchError, match="Leave out @v1"):
        bench.load_workload("squeezenet1.1@v1")
