"""The files that --preprocess takes, as people edit them."""

import json

import pytest

import bench
from bench.workloads.preprocess import card_for
from tests.support.helpers import write

PROCESSOR = {"image_mean": [0.5, 0.4, 0.2], "image_std": 0.25, "size": 256, "crop_size": 224, "resample": 3}
TIMM = {"input_size": [3, 224, 224], "mean": [0.5, 0.4, 0.2], "std": [0.25], "crop_pct": 0.875}


def preprocessing(config):
    return card_for(str(write(json.dumps(config), "net.json")), (224, 224)).preprocessing


@pytest.mark.parametrize(
    "config",
    [
        PROCESSOR,
        PROCESSOR | {"image_mean": ["0.5", "0.4", "0.2"], "size": "256", "resample": "3"},
        PROCESSOR | {"crop_size": {"height": 224.0, "width": 224, "longest_edge": None}, "crop_pct": None},
        PROCESSOR | {"do_flip_channel_order": "false"},
        TIMM,
        {"pretrained_cfg": TIMM | {"std": 0.25, "crop_pct": "0.875"}},
    ],
)
def test_other_spellings_give_the_same_preprocessing(config):
    found = preprocessing(config)
    assert (found["mean"], found["std"], found["size"]) == ([127.5, 102, 51], [0.25], [256, 256])
    assert (found["interpolation"], found["channels"]) == ("bicubic", "RGB")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (PROCESSOR | {"image_mean": [0.5, None, 0.5]}, '"image_mean.1" should be a valid number'),
        (PROCESSOR | {"image_std": [0.5, 0, 0.5]}, '"image_std.1" should be greater than 0'),
        (PROCESSOR | {"size": {"height": "N/A"}}, '"size.height" should be a valid integer'),
        (PROCESSOR | {"rescale_factor": "1/255"}, '"rescale_factor" should be a valid number'),
        (PROCESSOR | {"do_normalize": "maybe"}, '"do_normalize" should be a valid boolean'),
        (TIMM | {"crop_pct": "87.5%"}, '"crop_pct" should be a valid number'),
    ],
)
def test_a_bad_setting_is_named(config, cause):
    with pytest.raises(bench.BenchError, match=f"net.json: {cause}"):
        preprocessing(config)
