"""Pictures become the tensors that the models' own libraries make, with a library and without."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import bench
from bench.core.net import Input
from bench.data.dataset import Dataset
from bench.data.processing import preparer_for, settled
from bench.data.recipe import Preprocessing, changed
from bench.frontends.processor_steps import _CLASSES, _OF_MODEL_TYPES
from bench.frontends.processors import Processor, card_of_torchvision
from bench.workloads.preprocess import card_for
from tests.support.helpers import write
from tests.support.tiny_onnx import saved

pytestmark = pytest.mark.usefixtures("torch")
LIMIT = 0.005


@pytest.fixture
def photos(shared):
    """A photograph that is wider than high, and one that is higher than wide."""
    opened = (Image.open(path) for path in sorted((shared / "data/imagenet-500").glob("*.JPEG")))
    wide = next(one for one in opened if one.width > 1.2 * one.height)
    return [wide.convert("RGB"), next(one for one in opened if one.height > 1.2 * one.width).convert("RGB")]


@pytest.fixture
def installed(monkeypatch):
    """Says whether the libraries count as installed."""
    return lambda state: monkeypatch.setattr(Processor, "is_installed", state)


def prepared(fields, sides, pictures):
    recipe = settled(changed(Preprocessing(), fields), sides)
    preparer = preparer_for("net", Input((1, 3, *sides)), recipe, None)
    return recipe, [preparer.placed(picture)[0] for picture in pictures]


def from_file(config, sides):
    return card_for(str(write(json.dumps(config), "net.json")), sides).preprocessing


def assert_equal(ours, theirs, what):
    for own, expected in zip(ours, theirs, strict=True):
        _, height, width = expected.shape
        assert abs(own[:, :height, :width] - expected).mean() < LIMIT, what
        assert not own[:, height:].any() and not own[:, :, width:].any(), what


def by_transformers(config, pictures, **settings):
    import transformers

    write(json.dumps(config), "library/preprocessor_config.json")
    processor = transformers.AutoImageProcessor.from_pretrained("library")
    made = [processor(one, return_tensors="pt", **settings)["pixel_values"] for one in pictures]
    return [tensor.reshape(3, *tensor.shape[-2:]).numpy() for tensor in made], hasattr(
        processor, "post_process_object_detection"
    )


@pytest.mark.slow
def test_every_image_processor_of_transformers(photos, installed):
    from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

    names = {kinds.get("torchvision") or kinds["pil"] for kinds in IMAGE_PROCESSOR_MAPPING_NAMES.values()}
    counts = Counter()
    for name in sorted(names):
        config = {"image_processor_type": name}
        try:
            theirs, detects = by_transformers(config, photos)
            sides = tuple(np.max([tensor.shape[1:] for tensor in theirs], axis=0).tolist())
        except Exception:  # it gives patches, or needs more than a picture
            theirs, detects, sides = None, False, (224, 224)
        for route in ("library", "copy"):
            installed(route == "library")
            try:
                recipe, ours = prepared(from_file(config, sides), sides, photos)
            except bench.BenchError as error:
                assert name in str(error) and "--preprocess" in str(error)
                counts[route, "refused"] += 1
                continue
            is_own_size = theirs and (detects or theirs[0].shape == theirs[1].shape)
            asked = {key: recipe.processor["settings"].get(key) for key in ("size", "keep_aspect_ratio")}
            asked = {key: value for key, value in asked.items() if value is not None} | {"do_resize": True}
            expected = theirs if is_own_size else by_transformers(config | asked, photos)[0]
            assert_equal(ours, expected, (name, route))
            if route == "copy":  # what it records must mean the same to the library
                recorded = recipe.processor["settings"] | config
                assert_equal(ours, by_transformers(recorded, photos)[0], name)
            assert recipe.has_steps == (name.removesuffix("ImageProcessor") in _CLASSES), name
            counts[route, "equal" if is_own_size else "equal at the input's size"] += 1
    print(len(names), counts)
    assert counts["copy", "equal"] == len(_CLASSES) and counts["library", "equal"] > 2 * len(_CLASSES)


@pytest.mark.slow
def test_every_preprocessing_of_timm(photos, installed):
    import timm

    configs = (timm.get_pretrained_cfg(name).to_dict() for name in timm.list_pretrained())
    distinct = {repr(timm.data.resolve_data_config(pretrained_cfg=config)): config for config in configs}
    for config in distinct.values():
        transform = timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=config))
        theirs, sides = [transform(photo).numpy() for photo in photos], config["input_size"][1:]
        for state in (True, False):
            installed(state)
            recipe, ours = prepared(from_file({"pretrained_cfg": config}, sides), sides, photos)
            assert_equal(ours, theirs, config)
            assert recipe.has_steps
    print(len(distinct))
    assert {config["crop_mode"] for config in distinct.values()} >= {"center", "squash", "border"}


@pytest.mark.parametrize("sides", [(64, 64), (48, 81)])
@pytest.mark.parametrize("crop_pct", [0.9, 1.15])
@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_timm_is_asked_for_another_size(photos, installed, crop_mode, crop_pct, sides):
    from timm.data import create_transform

    config = {"input_size": [3, 224, 224], "crop_mode": crop_mode, "crop_pct": crop_pct}
    transform = create_transform((3, *sides), crop_mode=crop_mode, crop_pct=crop_pct, interpolation="bicubic")
    for state in (True, False):
        installed(state)
        ours = prepared(from_file(config, sides), sides, photos)[1]
        np.testing.assert_allclose(ours, [transform(photo) for photo in photos], atol=1e-5)


@pytest.mark.slow
def test_every_preset_of_torchvision_s_classifiers(photos, torch):
    from torchvision import models

    names = [*models.list_models(models), *models.list_models(models.video)]
    presets = [weights.transforms() for name in names for weights in models.get_model_weights(name)]
    for steps in {repr(steps): steps for steps in presets}.values():
        sides, is_video = (steps.crop_size[0], steps.crop_size[-1]), "Video" in repr(steps)
        recipe, ours = prepared(card_of_torchvision(steps, sides, "").preprocessing, sides, photos)
        clips = (torch.tensor(np.array(photo)).permute(2, 0, 1)[None] for photo in photos)
        theirs = [steps(clip)[:, 0] for clip in clips] if is_video else list(map(steps, photos))
        assert np.array_equal(ours, theirs) and recipe.has_steps, steps


SETTINGS = [
    {"size": 72, "crop_size": 64},
    {"size": [56, 72], "crop_size": [48, 64], "resample": 2},
    {"size": {"shortest_edge": 56}, "crop_size": 64, "do_center_crop": True},
    {"size": 64, "crop_size": 64, "do_normalize": False, "resample": 0},
    {
        "size": 64,
        "crop_size": 56,
        "do_normalize": True,
        "image_mean": [0.4, 0.5, 0.6],
        "image_std": [0.3, 0.4, 0.5],
    },
]
OWN_SETTINGS = {
    "EfficientNet": [
        {"size": 64, "rescale_offset": True, "rescale_factor": 1 / 127.5, "include_top": False},
        {"size": 64, "do_normalize": False},
    ],
    "ConvNext": [{"size": 64, "crop_pct": 1.15}],
    "PoolFormer": [{"size": [64, 64], "crop_size": 64, "crop_pct": 0.95}],
    "Yolos": [{"size": 100, "max_size": 120}],
    "MobileViT": [{"size": 72, "crop_size": 64, "do_flip_channel_order": False}],
}


@pytest.mark.slow
@pytest.mark.parametrize("family", _CLASSES)
def test_the_copy_with_other_settings(photos, installed, family):
    installed(False)
    compared = 0
    for settings in [*SETTINGS, *OWN_SETTINGS.get(family, ())]:
        config = settings | {"feature_extractor_type": f"{family}FeatureExtractor"}
        try:
            theirs, detects = by_transformers(config, photos)
        except (ValueError, AttributeError):  # this class takes no such size
            continue
        sides = tuple(np.max([one.shape[1:] for one in theirs], axis=0).tolist())
        try:
            ours = prepared(from_file(config, sides), sides, photos)[1]
        except bench.BenchError as error:
            assert "bench has no copy" in str(error)
            continue
        if detects or theirs[0].shape == theirs[1].shape:
            assert_equal(ours, theirs, settings)
            compared += 1
    assert compared >= 1


def test_the_copy_knows_the_class_for_a_model_s_type():
    from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES as theirs

    for kind in _OF_MODEL_TYPES.keys() & theirs.keys():
        assert theirs[kind]["torchvision"] == f"{_OF_MODEL_TYPES[kind]}ImageProcessor"


def net(height="64", width="64"):
    body = "{ y = ReduceMean<axes=[2,3], keepdims=0>(x) }"
    return saved(f"g (float[batch,3,{height},{width}] x) => (float[batch,3] y) {body}")


def tensors_of(workload, path):
    return [
        batch.tensor[0]
        for batch in Dataset(path, workload, None, "--calibration").only(range(2)).batches(1, {})
    ]


def folder_of(photos):
    Path("set").mkdir()
    for number, photo in enumerate(photos):
        photo.save(f"set/{number}.png", compress_level=0)
    return write("0.png 0\n1.png 1\n", "set/val.txt")


PERCEIVER = {"image_processor_type": "PerceiverImageProcessor", "size": 64, "crop_size": 80}
DEIT = {"feature_extractor_type": "DeiTFeatureExtractor", "size": 80, "crop_size": 64}


@pytest.mark.slow
@pytest.mark.parametrize("config", [PERCEIVER, DEIT])
def test_files_arrays_packages_and_shipped_folders_have_the_library_s_tensor(photos, config):
    import transformers

    photos = [photo.resize((120, 90)) for photo in photos]
    theirs, data = by_transformers(config, photos)[0], folder_of(photos)
    np.savez("set.npz", items=np.stack(photos), labels=[0, 1])
    loaded = bench.load_workload(net(), preprocess="library")
    packed = bench.load_workload(bench.new(loaded, "package"))
    extended = bench.load_workload(bench.new("package", "extension"))
    for workload, path in ((loaded, data), (loaded, "set.npz"), (packed, data), (extended, data)):
        assert np.array_equal(tensors_of(workload, path), theirs)

    (result,) = bench.run(packed, data=data, devices="cpu")
    stated = bench.engine(result, "out", force=True).manifest["preprocessing"]
    assert stated["processor"] == result.workload.preprocessing["processor"]
    assert ("mean" in stated) == (config is DEIT)
    assert stated["processor"]["name"].endswith("ImageProcessor") and "--mean" not in str(result.warnings)
    shipped = transformers.AutoImageProcessor.from_pretrained("out")
    assert np.array_equal(shipped(photos, return_tensors="pt")["pixel_values"], theirs)


@pytest.mark.parametrize("state", [True, False])
def test_another_size_keeps_the_share_of_the_crop(photos, installed, state):
    by_transformers(DEIT, photos)
    installed(state)
    open_net = net("height", "width")
    workload = bench.load_workload(open_net, preprocess="library", dims={"height": 32, "width": 48})
    ours, package = tensors_of(workload, folder_of(photos)), bench.new(workload, "package")
    assert_equal(ours, by_transformers(DEIT | {"size": [40, 60], "crop_size": [32, 48]}, photos)[0], state)
    larger = bench.load_workload(package, dims={"height": 64, "width": 64})
    assert_equal(tensors_of(larger, "set"), by_transformers(DEIT, photos)[0], state)


@pytest.mark.parametrize("state", [True, False])
def test_a_detector_s_picture_that_does_not_fit_is_made_as_large_as_fits(photos, installed, state):
    config = {"image_processor_type": "DetrImageProcessor"}
    theirs = by_transformers(config, photos, size={"max_height": 96, "max_width": 128})[0]
    installed(state)
    assert_equal(prepared(from_file(config, (96, 128)), (96, 128), photos)[1], theirs, state)


def test_a_size_that_the_library_cannot_give_is_refused(photos):
    with pytest.raises(bench.BenchError, match=r"ConvNextImageProcessor.*--preprocess imagenet"):
        prepared(from_file({"image_processor_type": "ConvNextImageProcessor"}, (32, 48)), (32, 48), photos)


def test_a_flag_or_an_edit_changes_one_step_and_the_processor_is_no_longer_named(photos):
    theirs, data = by_transformers(DEIT, photos)[0], folder_of(photos)
    package = bench.new(bench.load_workload(net(), preprocess="library"), "package")
    flagged = bench.load_workload(package, preprocessing={"channels": "BGR"})
    extension = bench.new(flagged, "extension")
    manifest = package / "workload.toml"
    manifest.write_text(manifest.read_text().replace('"RGB"', '"BGR"'))
    for workload in (flagged, bench.load_workload(extension), bench.load_workload(package)):
        assert_equal(tensors_of(workload, data), [tensor[::-1] for tensor in theirs], workload.name)
        assert not workload.recipe.processor
    by_transformers(PERCEIVER, photos)
    with pytest.raises(bench.BenchError, match="--mean=1 changes one step, but bench has no copy"):
        bench.load_workload(net(), preprocess="library", preprocessing={"mean": "1"})


def test_steps_that_the_installed_library_does_not_follow_are_not_stated(photos, monkeypatch):
    monkeypatch.setattr("bench.frontends.processor_steps._LEVIT_MARGIN", 1.1)
    config = {"image_processor_type": "LevitImageProcessor"}
    recipe, ours = prepared(from_file(config, (224, 224)), (224, 224), photos)
    assert not recipe.has_steps and np.array_equal(ours, by_transformers(config, photos)[0])


@pytest.mark.parametrize("state", [True, False])
def test_a_file_without_a_class_takes_it_from_the_model_s_type(photos, installed, state):
    theirs = by_transformers(DEIT, photos)[0]
    write(json.dumps({"do_resize": True, "size": 80, "crop_size": 64}), "saved/preprocessor_config.json")
    installed(state)
    with pytest.raises(bench.BenchError, match='no "image_processor_type"'):
        prepared(card_for("saved", (64, 64)).preprocessing, (64, 64), photos)
    write(json.dumps({"model_type": "deit"}), "saved/config.json")
    assert_equal(prepared(card_for("saved", (64, 64)).preprocessing, (64, 64), photos)[1], theirs, state)


def test_the_frames_of_a_clip_go_through_the_library(photos):
    import transformers

    processor = transformers.VideoMAEImageProcessor(size=32, crop_size=32)
    recipe = settled(changed(Preprocessing(), from_file(processor.to_dict(), (32, 32))), (32, 32))
    ours = preparer_for("net", Input((1, 2, 3, 32, 32)), recipe, None).from_pictures(photos)
    assert np.array_equal(ours, processor(photos, return_tensors="pt")["pixel_values"][0])
