"""The files that --preprocess takes, as people edit them."""

import json

import pytest

import bench
from bench.data.processing import copy_of
from bench.frontends.processors import Processor
from bench.workloads.preprocess import card_for
from tests.support.helpers import write

PROCESSOR = {"image_mean": [0.5, 0.4, 0.2], "image_std": 0.25, "size": 256, "crop_size": 224, "resample": 3}
PROCESSOR |= {"image_processor_type": "CLIPImageProcessor"}
TIMM = {"input_size": [3, 224, 224], "mean": [0.5, 0.4, 0.2], "std": [0.25], "crop_pct": 0.875}


def preprocessing(config):
    card = card_for(str(write(json.dumps(config), "net.json")), (224, 224))
    return copy_of(Processor(**card.preprocessing["processor"]))


@pytest.mark.parametrize(
    "config",
    [
        PROCESSOR,
        PROCESSOR | {"image_mean": ["0.5", "0.4", "0.2"], "size": "256", "resample": "3"},
        PROCESSOR | {"crop_size": {"height": 224.0, "width": 224, "longest_edge": None}, "crop_pct": None},
        PROCESSOR | {"do_pad": "false", "image_processor_type": "CLIPImageProcessorFast"},
        {"image_processor": PROCESSOR, "processor_class": "CLIPProcessor"},
        TIMM,
        {"pretrained_cfg": TIMM | {"std": 0.25, "crop_pct": "0.875"}},
    ],
)
def test_other_spellings_give_the_same_preprocessing(config):
    found = preprocessing(config)
    assert (found.mean, found.std, found.size) == ((127.5, 102, 51), (0.25,), (256, 256))
    assert (found.interpolation, found.channels) == ("bicubic", "RGB")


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


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (PROCESSOR | {"do_thumbnail": True}, 'it sets "do_thumbnail"'),
        (PROCESSOR | {"pad_size": 300, "do_pad": True}, 'it sets "pad_size"'),
        (PROCESSOR | {"resample": 4}, 'its "resample" is 4'),
        (PROCESSOR | {"size": {"max_height": 9, "max_width": 9}}, 'its "size" has max_height and max_width'),
        (PROCESSOR | {"image_processor_type": "MyImageProcessor"}, "not one of the common ones"),
        (TIMM | {"crop_mode": "rrc"}, "its crop_mode is rrc"),
    ],
)
def test_the_copy_refuses_what_it_does_not_know(config, cause):
    with pytest.raises(bench.BenchError, match=f"bench has no copy of .*{cause}"):
        preprocessing(config)
