"""A plan for pictures, clips or arrays gives the inputs and the scores of plain --data."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import bench
from bench.agent.steps import plans
from bench.results.evidence import Records, evidence_for
from bench.tasks.plans import plan_steps
from bench.tasks.table import plan_task
from tests.support.classifiers import colour_net
from tests.support.helpers import write
from tests.support.steps import answers_with, pipeline_rows
from tests.support.tiny_onnx import noise, saved

pytest.importorskip("cv2")
SIZES = [(41, 30), (44, 46), (24, 16)]  # each release of Pillow resizes these across before down
PLANES = "N,3,16,24"
DEVICES = [None, {"PIL"}, {"cv2"}]


def picture(path, size):
    pixels = np.random.default_rng(list(path.encode())).integers(256, size=(*size[::-1], 3), dtype=np.uint8)
    Image.fromarray(pixels).save(write(b"", path))


def pictures(folder="set", suffix="jpg"):
    for number, size in enumerate(SIZES):
        picture(f"{folder}/{number}.{suffix}", size)
    return folder


def passing_on(shape=PLANES, output="y"):
    return saved(f"g (float[{shape}] x) => (float[{shape}] {output}) {{ {output} = Identity(x) }}")


def averaging(output="logits"):
    mean = f"{output} = ReduceMean<axes=[2,3],keepdims=0>(x)"
    return saved(f"g (float[{PLANES}] x) => (float[N,3] {output}) {{ {mean} }}")


def runner_of(path):
    session = onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))


def assert_same_rows(path, data, name, devices=DEVICES, **keywords):
    workload, infer = bench.load_workload(path, **keywords), runner_of(path)
    task = plan_task(workload, data, name)
    batch = next(task.dataset.batches(len(SIZES), {}))
    plain = task.answers_to(batch, infer(task.dataset.feed(batch)))
    assert len(np.unique(plain)) > 1
    for modules in devices:
        assert np.array_equal(pipeline_rows(workload, task, infer, modules), plain)
    return plan_steps(workload, task)


@pytest.mark.parametrize("shape", [PLANES, "N,1,16,24", "N,16,24,3"])
@pytest.mark.parametrize(
    "steps",
    [
        {"resize": "squash", "size": "21x29", "interpolation": "opencv"},
        {"resize": "short-side", "size": 27, "interpolation": "bicubic"},
        {"resize": "cover", "size": "19x27", "interpolation": "lanczos"},
        {"resize": "contain", "size": "19x27", "interpolation": "nearest"},
        {"resize": "letterbox", "interpolation": "opencv"},
        {"resize": "fit", "size": "12x20"},
    ],
)
def test_every_way_to_resize_gives_the_host_s_tensors_with_either_library(shape, steps):
    assert_same_rows(
        passing_on(shape),
        pictures(),
        "agreement",
        preprocessing={"mean": "9", "scale": 0.5, "std": "3"} | steps,
    )


def test_a_mean_image_goes_with_the_plan():
    np.save("mean.npy", 100 * noise(3, 30, 30))
    assert_same_rows(
        passing_on(), pictures(suffix="png"), "agreement", preprocessing={"mean": "mean.npy", "size": 30}
    )


def test_clips():
    for clip, size in enumerate(SIZES):
        for frame in (1, 2, 10, 11):
            picture(f"set/{clip}/{frame}.jpg", size)
    steps = assert_same_rows(
        passing_on("N,3,2,16,24"), "set", "agreement", preprocessing={"mean": "1,2,3", "size": 30}
    )
    assert steps.takes == "clip"


@pytest.mark.parametrize(
    ("values", "takes"), [(noise(3, 3, 16, 24), "array"), (np.uint8(abs(noise(3, 9, 7, 3)) * 60), "picture")]
)
def test_arrays_are_tensors_or_pictures(values, takes):
    np.save("items.npy", values)
    assert (
        assert_same_rows(passing_on(), "items.npy", "agreement", [None], preprocess="imagenet").takes == takes
    )


def test_named_arrays_with_a_shared_input_and_a_later_batch_axis():
    ports = "(float[4,batch] a, float[batch,4] b, float c) => (float[4,batch] y)"
    net = saved(f"g {ports} {{ t = Transpose(b) y = Sum(a, t, c) }}")
    np.savez("items.npz", a=noise(3, 4), b=noise(3, 4, seed=1), c=np.float32(7))
    assert_same_rows(net, "items.npz", "agreement")


@pytest.mark.parametrize("task", ["classification", "multi-label", "embedding"])
def test_the_tasks_with_one_vector(task):
    data = pictures()
    if task == "classification":
        write("0.jpg 0\n1.jpg 1\n2.jpg 2\n", "set/val.txt")
    elif task == "multi-label":
        write("file_name,labels\n0.jpg,0;1\n1.jpg,2\n2.jpg,1\n", "set/metadata.csv")
    assert_same_rows(averaging(), data, task, preprocess="imagenet")


@pytest.mark.parametrize("resize", ["squash", "letterbox", "fit"])
@pytest.mark.parametrize(
    "head", ["float[N,3,16,24] y) { y = Identity(x)", "int64[N,1,16,24] y) { y = ArgMax<axis=1>(x)"]
)
def test_masks(resize, head):
    pictures("set/images", "png")
    for number, (width, height) in enumerate(SIZES):
        Image.fromarray(np.uint8(np.indices((height, width))[0] % 3)).save(
            write(b"", f"set/masks/{number}.png")
        )
    net = saved(f"g (float[{PLANES}] x) => ({head} }}")
    assert_same_rows(
        net, "set", "segmentation", [{"PIL"}], preprocess="imagenet", preprocessing={"resize": resize}
    )


def test_without_data_the_outputs_and_the_preprocessing_decide():
    pictures()
    item = Path("set/0.jpg").read_bytes()
    for make, output, task, key in (
        (averaging, "y", "classification", "classes"),
        (averaging, "embedding", "embedding", "embedding"),
        (passing_on, "mask", "segmentation", "mask"),
        (passing_on, "y", "agreement", "y"),
    ):
        steps = plan_steps(bench.load_workload(net := make(output=output), preprocess="imagenet"))
        assert (steps.task, steps.takes) == (task, "picture")
        assert key in answers_with(None, steps, runner_of(net), [item])[0]
    assert plan_steps(bench.load_workload(averaging())).takes == "array"


def test_a_device_is_told_what_it_needs_and_what_would_help():
    plan = plan_steps(bench.load_workload(averaging(), preprocess="imagenet")).to_json()
    assert json.loads(json.dumps(plan)) == plan
    assert plans.lacking(plan, {"PIL", "cv2"}.__contains__) == ([], [])
    assert plans.lacking(plan, {"PIL"}.__contains__) == ([], ["opencv-python-headless"])
    assert plans.lacking(plan, {"cv2"}.__contains__) == ([], ["pillow"])
    assert plans.lacking(plan, set().__contains__) == (["pillow"], ["opencv-python-headless"])


@pytest.mark.slow
def test_a_processor_without_a_copy_runs_on_the_device_itself(torch):
    import transformers

    transformers.ViTImageProcessor(
        size={"height": 16, "width": 24}, resample=0, do_center_crop=False
    ).save_pretrained("saved")
    settings = json.loads(Path("saved/preprocessor_config.json").read_text()) | {"unknown_setting": 1}
    write(json.dumps(settings), "saved/preprocessor_config.json")
    steps = assert_same_rows(passing_on(), pictures(), "agreement", [None], preprocess="saved")
    assert "transformers" in plans.lacking(steps.to_json(), {"PIL"}.__contains__)[0]


@pytest.mark.slow
def test_a_fast_resize_is_scored_for_what_it_costs_and_kept_apart():
    # A resize that does not smooth sees only the blue columns of a picture that is mostly red.
    pixels = np.zeros((8, 40, 3), np.uint8)
    pixels[..., 0], pixels[:, 2::5] = 255, (0, 0, 255)
    for number in range(12):
        Image.fromarray(pixels).save(write(b"", f"set/{number}.png"))
    write("".join(f"{number}.png 2\n" for number in range(12)), "set/val.txt")
    keywords = colour_net(8, 8) | {"data": "set", "threads": 1, "preprocessing": {"size": 8}}
    with pytest.raises(bench.BenchError, match="only --pipeline scores"):
        bench.run(**keywords, fast_resize=True)
    (exact,), (fast,) = (bench.run(**keywords, pipeline=True, fast_resize=is_on) for is_on in (False, True))
    assert (exact.accuracy.top1, fast.accuracy.top1, fast.outcome) == (100, 0, "fail")
    assert fast.workload.preprocessing["interpolation"] == "opencv"
    assert not evidence_for(exact, Records([exact, fast])).objections()
