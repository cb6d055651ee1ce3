"""Checkpoints load as training scripts save them, and none of their code runs."""

import argparse
import collections
import hashlib
import json
import os
import shutil
import sys
import threading
import types
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import bench
from tests.support.helpers import write
from tests.support.modules import built, model_file, run_one, saved_bert

pytestmark = pytest.mark.usefixtures("torch")
WRAPPERS = ["model", "module", "_orig_mod"]


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def shifted(module, by=1):
    return {
        name: value + by if value.is_floating_point() else value
        for name, value in module.state_dict().items()
    }


def behind(prefix, state):
    return {prefix + name: value for name, value in state.items()}


def saved(content, name="last.ckpt", **options):
    import torch

    torch.save(content, name, **options)
    return name


def module_of(workload, weights=None, **options):
    return bench.load_workload(workload, weights, **options).frontend.network.module


def assert_has(module, state):
    own = module.state_dict()
    assert own.keys() == state.keys() and all(own[name].equal(state[name]) for name in own)


def refusal(workload, weights=None):
    with pytest.raises(bench.BenchError) as caught:
        bench.load_workload(workload, weights)
    assert not Path("sprung").exists()
    return str(caught.value)


@pytest.fixture
def server(tmp_path):
    """Serves the folder `served` on loopback, and returns its address."""
    (tmp_path / "served").mkdir()
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory="served")) as own:
        threading.Thread(target=own.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield f"http://127.0.0.1:{own.server_port}"
        own.shutdown()


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("key", ["state_dict", "model", "model_state_dict", "net"])
def test_the_weights_are_found_among_all_that_training_saves(torch, key, is_zip):
    module, state = built(), shifted(built())
    optimizer = torch.optim.Adam(module.parameters())
    module(torch.zeros(2, 3, 5, 5)).sum().backward()
    optimizer.step()
    checkpoint = {
        key: behind("module.", state),
        "optimizer": optimizer.state_dict(),
        "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [3]).state_dict(),
        "args": argparse.Namespace(lr=0.1, data=Path("data"), sizes=range(3)),
        "best": np.float64(0.9),
        "history": collections.defaultdict(list, loss=[np.float32(1), torch.tensor(2.0)]),
        "random": (np.random.get_state(), torch.get_rng_state()),
        "loss": torch.tensor(0.3),
        "version": torch.__version__,
    }
    assert_has(module_of(model_file(), saved(checkpoint, _use_new_zipfile_serialization=is_zip)), state)


def test_lightning_s_settings_and_loss_buffers_are_passed_over(torch, monkeypatch):
    home = "lightning_fabric"
    settings_type = type("AttributeDict", (dict,), {"__module__": f"{home}.utilities.data"})
    state, average = shifted(built()), shifted(built(), 2)
    more = {
        "criterion.weight": torch.ones(5),
        "ce.weight": torch.ones(5),
        "loss_fn.vgg.weight": torch.ones(2, 2),
    }
    with monkeypatch.context() as patch:  # the reader needs no Lightning
        for name in (home, f"{home}.utilities.data"):
            patch.setitem(sys.modules, name, types.SimpleNamespace(AttributeDict=settings_type))
        checkpoint = {
            "pytorch-lightning_version": "2.6.6",
            "current_model_state": behind("net.", state) | more,
            "state_dict": behind("net.", average) | more,
            "hyper_parameters": settings_type(lr=0.1),
        }
        saved(checkpoint)
    assert_has(module_of(model_file(), "last.ckpt"), average)


@settings(max_examples=30)
@given(*[st.lists(st.sampled_from(WRAPPERS), max_size=3)] * 2, st.booleans())
def test_wrappers_are_overlooked_in_any_order_and_place(outer, inner, is_safetensors):
    from safetensors.torch import save_file
    from torch import nn

    from bench.frontends.torch.weights import load_weights

    module = nn.ModuleDict({"model": nn.Sequential(nn.Linear(2, 2)), "head": nn.Linear(2, 2)})
    state = shifted(module)
    stored = {
        ".".join([*outer, name.split(".")[0], *inner, name.partition(".")[2]]): value
        for name, value in state.items()
    }
    (save_file if is_safetensors else saved)(stored, "weights")
    load_weights(module, Path("weights"))
    assert_has(module, state)


@pytest.mark.parametrize("prefix", ["", "model.", "module.model._orig_mod.", "_orig_mod.module."])
def test_a_real_child_called_model_keeps_its_own_weights(torch, prefix):
    from bench.frontends.torch.weights import load_weights

    def layer():
        return torch.nn.ModuleDict({"fc": torch.nn.Linear(2, 2)})

    module = layer()
    module.update({"model": layer(), "module": layer()})
    state = shifted(module)
    load_weights(module, Path(saved(behind(prefix, state))))
    assert_has(module, state)


def test_of_plain_and_averaged_weights_the_user_chooses(torch):
    plain, average, name = shifted(built()), shifted(built(), 2), model_file()
    saved({"model": plain, "model_ema": behind("module.", average) | {"n_averaged": torch.tensor(3)}})
    assert "several sets of weights that fit: model, model_ema.module" in refusal(name, "last.ckpt")
    assert_has(module_of(name, "last.ckpt:model"), plain)
    assert_has(module_of(name, "last.ckpt:model_ema"), average)
    assert_has(module_of(bench.new(bench.load_workload(name, "last.ckpt:model_ema"), "mine")), average)
    assert "Choose from model, model_ema" in refusal(name, "last.ckpt:ema")
    saved({"state_dict": behind("model.", plain) | behind("ema.module.", average)})
    assert "last.ckpt:state_dict.ema" in refusal(name, "last.ckpt")
    assert_has(module_of(name, "last.ckpt:state_dict.model"), plain)
    assert_has(module_of(name, saved({"model": plain, "ema": shifted(built())})), plain)


def test_a_model_of_timm_takes_the_averaged_weights_as_timm_does_and_says_so():
    import timm

    model = timm.create_model("test_resnet", num_classes=3)
    saved(
        {
            "state_dict": shifted(model, 0),
            "state_dict_ema": shifted(model, 0.01),
            "args": argparse.Namespace(),
        }
    )
    workload = bench.load_workload("timm:test_resnet", "last.ckpt", dims="resolution=32")
    theirs = timm.create_model("test_resnet", num_classes=3, checkpoint_path="last.ckpt")
    assert_has(workload.frontend.network.module, theirs.state_dict())
    assert '"state_dict_ema" was taken' in workload.warnings()[0]


def test_a_fine_tuned_resnet18_gives_timm_s_top_1(torch):
    import timm

    torch.manual_seed(0)
    model, draw = timm.create_model("resnet18", num_classes=3), np.random.default_rng(0)
    for number in range(24):
        pixels = draw.integers(200, size=(6, 7, 3)) + 25 * np.eye(3)[number % 3]
        Path(f"val/{'abc'[number % 3]}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(pixels)).resize((91, 80)).save(f"val/{'abc'[number % 3]}/{number}.png")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    pictures, labels = zip(*timm.data.ImageDataset("val", transform=transform), strict=True)
    pictures, labels = torch.stack(pictures), torch.tensor(labels)
    optimizer = torch.optim.Adam(model.fc.parameters(), 0.01)
    with torch.no_grad():
        features = model.eval().forward_head(model.forward_features(pictures), pre_logits=True)
    for _ in range(100):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model.fc(features[::2]), labels[::2]).backward()
        optimizer.step()
    saved(
        {
            "state_dict": behind("model._orig_mod.", model.state_dict()),
            "optimizer_states": [optimizer.state_dict()],
        }
    )
    top1 = 100 * float((model.fc(features).argmax(1) == labels).float().mean())
    result = run_one("timm:resnet18", weights="last.ckpt", data="val")
    assert (
        result.outcome == "pass" and 40 < top1 < 100 and result.accuracy.top1 == pytest.approx(top1, abs=0.01)
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: {"state_dict": built().state_dict(), "more": Trap()}, "code of posix.mkdir"),
        (lambda: {"model": built().stem}, "code of torch.nn.modules.container.Sequential"),
        (lambda: {"epoch": 3}, "no tensors by name"),
        (lambda: list(built().state_dict().values()), "no tensors by name"),
    ],
)
@pytest.mark.parametrize("is_zip", [True, False])
def test_a_file_that_needs_code_or_has_no_weights_is_refused(content, cause, is_zip, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    saved(content(), "best.pth", _use_new_zipfile_serialization=is_zip)
    for name in (model_file(), "timm:test_resnet", "torchvision:squeezenet1_1", saved_bert()):
        assert cause in refusal(name, "best.pth")


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_other_bad_files_name_their_cause(torch):
    name, whole = model_file(), Path(saved(built().state_dict(), "best.pt")).read_bytes()
    assert "Give it to --weights" in refusal("best.pt")
    assert "truncated or corrupt" in refusal(name, write(whole[:-200], "cut.pt"))
    assert "Git LFS" in refusal(name, write("version https://example.invalid/git-lfs/spec/v1", "a.pt"))
    assert "usual pickle protocol" in refusal(name, saved(built().state_dict(), pickle_protocol=4))
    torch.jit.save(torch.jit.trace(built().stem, torch.zeros(1, 3, 5, 5)), "script.pt")
    assert "TorchScript" in refusal(name, "script.pt")
    index = write(json.dumps({"weight_map": {"a": "../best.pt"}}), "in/pytorch_model.bin.index.json")
    assert "does not name files in its folder" in refusal(name, index)


@pytest.mark.parametrize("release", ["2.5.1", "2.9.1+cu128", "2.10.0a0+git1234"])
def test_a_release_with_a_hole_in_its_loader_reads_no_checkpoint(torch, monkeypatch, release):
    from bench.frontends.torch.checkpoints import read_checkpoint

    saved(built().state_dict())
    monkeypatch.setattr(torch, "__version__", release)
    monkeypatch.setattr(torch, "load", pytest.fail)
    with pytest.raises(bench.BenchError, match="pip install --upgrade"):
        read_checkpoint(Path("last.ckpt"))


def test_a_mismatch_lists_the_keys(torch):
    state, name = shifted(built()), model_file()
    del state["gate.fc.bias"], state["stem.1.running_var"]
    assert 'lacks 2 tensors: "stem.1.running_var", "gate.fc.bias"' in refusal(name, saved(state))
    found = refusal(name, saved(state | {"output.bias": torch.ones(7), "extra.weight": torch.ones(2)}))
    assert '"gate.fc.bias"' in found and 'no place for 1 tensor: "extra.weight"' in found
    assert '"output.bias" is 7, but the module needs 5' in found
    saved(behind("backbone.", shifted(built())) | {"head.weight": torch.ones(2, 5)})
    assert '"head.weight"' in refusal(name, "last.ckpt")
    assert_has(module_of(name, "last.ckpt:backbone"), shifted(built()))


@pytest.mark.parametrize(("name", "lost"), [("test_resnet", "fc.bias"), ("dla46_c", "base_layer.1.weight")])
def test_timm_keeps_no_random_tensor_and_drops_no_head(name, lost):
    """timm itself loads DLA without asking for every tensor."""
    import timm

    state = timm.create_model(name, num_classes=3).state_dict()
    assert f'"{lost}"' in refusal(f"timm:{name}", saved({key: state[key] for key in state if key != lost}))
    deeper = {key.replace("fc.", "fc.1."): value for key, value in state.items()}
    assert '"fc.1.weight"' in refusal(f"timm:{name}", saved(deeper))


def test_a_tensor_that_only_training_reads_may_be_missing(torch):
    class Noisy(torch.nn.Linear):
        def __init__(self):
            super().__init__(4, 2)
            self.noise = torch.nn.Parameter(torch.rand(4))

        def forward(self, x):
            return super().forward(x + self.noise if self.training else x.to(self.noise.dtype))

    saved(torch.nn.Linear(4, 2).state_dict())
    first, second = (run_one((Noisy(), torch.zeros(1, 4)), weights="last.ckpt") for _ in range(2))
    assert first.outcome == "pass" and first.workload.net_sha256 == second.workload.net_sha256


def test_wav2vec2_loads_without_its_embedding_for_masked_frames(torch):
    import transformers
    from safetensors.torch import save_file

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.Wav2Vec2Config(conv_dim=[8] * 7, num_conv_pos_embeddings=16, **sizes)
    (model := transformers.Wav2Vec2ForCTC(config).eval()).save_pretrained("speech")
    state = model.state_dict()
    del state["wav2vec2.masked_spec_embed"]
    save_file(state, "speech/model.safetensors")
    sound = torch.randn(1, 2000)
    torch.testing.assert_close(module_of("speech").eval()(sound).logits, model(sound).logits)
    del state["lm_head.bias"]
    save_file(state, "speech/model.safetensors")
    assert 'lacks 1 tensor: "lm_head.bias"' in refusal("speech")


def as_bin(folder, is_sharded):
    """Replaces a saved model's safetensors with the files that older releases of transformers wrote."""
    from safetensors.torch import load_file

    state = {name: value.clone() for name, value in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    places = {name: f"pytorch_model-0000{1 + n % 2}-of-00002.bin" for n, name in enumerate(state)}
    if is_sharded:
        write(json.dumps({"weight_map": places}), folder / "pytorch_model.bin.index.json")
    else:
        places = dict.fromkeys(state, "pytorch_model.bin")
    for file in set(places.values()):
        saved({name: value for name, value in state.items() if places[name] == file}, folder / file)
    return folder


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_folder_a_repository_and_a_package_may_have_bin_files(monkeypatch, is_sharded):
    import huggingface_hub
    import transformers

    state = transformers.AutoModelForSequenceClassification.from_pretrained(saved_bert()).state_dict()

    def snapshot_download(name, allow_patterns, **rest):
        for file in huggingface_hub.utils.filter_repo_objects(
            os.listdir("bert"), allow_patterns=allow_patterns
        ):
            write(Path("bert", file).read_bytes(), f"cache/{file}")
        return "cache"

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    saved(Trap(), "bert/pytorch_model.bin")
    assert_has(module_of("hf:some/bert", "trained"), state)
    assert not Path("cache/pytorch_model.bin").exists()
    shutil.rmtree("cache")
    Path("bert/pytorch_model.bin").unlink()
    assert_has(module_of(as_bin(Path("bert"), is_sharded)), state)
    assert_has(module_of("hf:some/bert", "trained"), state)
    file = "bert/pytorch_model.bin" + (".index.json" if is_sharded else "")
    bench.new("bert", "whole")
    bench.new(bench.load_workload("hf:some/bert", file), "apart")
    shutil.rmtree("bert"), shutil.copytree("cache", "bert", ignore=shutil.ignore_patterns("pytorch*"))
    assert_has(module_of("whole"), state)
    assert_has(module_of("apart"), state)


def test_a_model_of_transformers_takes_a_checkpoint_and_refuses_another_s():
    import transformers

    def state_of(folder, **settings):
        kind = transformers.AutoModelForSequenceClassification
        return shifted(kind.from_pretrained(saved_bert(folder, **settings)))

    state = state_of("bert")
    assert_has(module_of("bert", saved({"state_dict": behind("model.module.", state)})), state)
    assert '"bert.encoder.layer.1.' in refusal("bert", saved(state_of("deep", num_hidden_layers=2)))
    two = state_of("two", id2label={0: "No", 1: "Yes"})
    assert '"classifier.bias" is 2, but the module needs 3' in refusal("bert", saved(two))


def test_a_program_and_a_reference_take_a_checkpoint(torch):
    state, name = shifted(built(), 0.1), model_file()
    torch.export.save(torch.export.export(built(), (torch.zeros(2, 3, 12, 12),)), "m.pt2")
    assert_has(module_of("m.pt2", saved({"model": behind("module.", state)})), state)
    bench.load_workload(name, "last.ckpt").export("net.onnx")
    assert run_one("net.onnx", reference=name, weights="last.ckpt").outcome == "pass"
    assert run_one("net.onnx", reference=name).outcome == "fail"


@pytest.mark.parametrize("name", ["mnasnet0_5", "squeezenet1_1", "googlenet", "lraspp_mobilenet_v3_large"])
def test_a_fine_tuned_model_of_torchvision(name):
    from torchvision import models

    options = {"googlenet": {"init_weights": False}, "lraspp_mobilenet_v3_large": {"weights_backbone": None}}
    state = dict(models.get_model(name, num_classes=3, **options.get(name, {})).state_dict())
    workload = bench.load_workload(f"torchvision:{name}", saved({"model": state}))
    assert_has(workload.frontend.network.module, state)
    assert not workload.card.labels


def test_torchvision_s_published_weights_are_fetched_checked_and_kept(torch, server, monkeypatch):
    """The published DenseNets have the names of an old release, which torchvision converts."""
    from torchvision import models

    state = models.densenet121().state_dict()
    old = {
        n.replace("norm1.", "norm.1.").replace("conv2.", "conv.2."): state[n]
        for n in state
        if "tracked" not in n
    }
    content = Path(saved(old)).read_bytes()
    file = f"served/densenet121-{hashlib.sha256(content).hexdigest()[:8]}.pth"
    monkeypatch.setenv("TORCH_HOME", "torch")
    monkeypatch.setattr(models.DenseNet121_Weights.DEFAULT.value, "url", f"{server}/{Path(file).name}")
    assert "404" in refusal("torchvision:densenet121", "trained")
    write(content[:-1], file)
    assert "invalid hash" in refusal("torchvision:densenet121", "trained")
    write(content, file)
    assert bench.fetch("torchvision:densenet121").read_bytes() == content
    Path(file).unlink()
    workload = bench.load_workload("torchvision:densenet121", "trained")
    assert_has(workload.frontend.network.module, models.densenet121(weights="DEFAULT").state_dict())
    assert len(workload.card.labels) == 1000 and not workload.is_seeded
    assert_has(module_of(bench.new(workload, "mine")), state)


def test_a_package_s_address_may_give_a_checkpoint(server):
    saved({"model": shifted(built())}, "served/best.pth")
    model_file(name="mine/model.py")
    write(f'definition = "model.py:build"\n[weights]\nurl = "{server}/best.pth"', "mine/workload.toml")
    bench.fetch("mine")
    assert_has(module_of("mine", "trained"), shifted(built()))
