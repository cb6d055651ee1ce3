"""--threads and --option, from the flag to the report."""

import csv
import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bench
from bench.agent.backends import tensorrt_layouts as layouts
from bench.analysis.comparison import match
from bench.core.options import BuildOptions
from bench.devices.config import Device, add_device, find_device
from bench.devices.launchers import python_command
from bench.results.cells import cells_of
from bench.runtimes.support import configured
from tests.support.helpers import TINY, cli, write
from tests.support.results import changed


def spelt(*entries, backend="tensorrt"):
    return configured([Device("it", backend=backend)], BuildOptions(settings=entries))[1]


def last_build():
    return json.loads(Path("builds.log").read_text().splitlines()[-1])


def test_a_setting_has_one_spelling_however_it_is_typed():
    plain = spelt("sparsity=on", "workspace=2048", "aux_streams=2")
    assert spelt("Aux-Streams = 02", "WORKSPACE=2 GiB", "sparsity=True", "sparsity=True") == plain
    assert plain.further == {"aux_streams": "2", "sparsity": "on", "workspace": "2048"}


@pytest.mark.parametrize(
    ("entries", "said"),
    [
        (["worksapce=1"], 'Did you mean "workspace".*\n  it: workspace, sparsity, aux_streams'),
        (["threads=2"], "Use --threads"),
        (["workspace"], "Write KEY=VALUE"),
        (["workspace="], "Write KEY=VALUE"),
        (["workspace=lots"], "Give a size in MiB"),
        (["aux_streams=-1"], "a number from 0 to 64"),
        (["sparsity=on", "Sparsity=off"], "given twice"),
        (["input_layout=nhwc"], "linear, hwc, hwc8"),
    ],
)
def test_a_bad_setting_is_refused_with_what_to_give(entries, said):
    with pytest.raises(bench.BenchError, match=said):
        spelt(*entries)


@given(
    st.text(max_size=12), st.sampled_from(["workspace", "aux_streams", "sparsity", "input_type", "plugins"])
)
def test_any_value_is_refused_or_keeps_its_spelling(text, key):
    try:
        options = spelt(f"{key}={text}")
    except bench.BenchError:
        return
    assert spelt(*options.settings) == options


@pytest.mark.parametrize("count", [0, -1, 5000, 1.5])
def test_a_bad_number_of_threads_is_refused(count):
    with pytest.raises(bench.BenchError, match="--threads is"):
        bench.run(write(TINY), devices="cpu", threads=count)


@pytest.mark.slow
def test_each_number_of_threads_is_a_cell_that_reports_resume_and_compare_tell_apart():
    results = bench.run(write(TINY), devices="cpu", threads=[1, 2], options={"spinning": False})
    assert [(r.outcome, r.threads, r.options) for r in results] == [
        ("pass", count, {"spinning": "off"}) for count in (1, 2)
    ]
    assert [cell.precision for cell in cells_of(results)] == [
        "fp32, spinning off, 1 thread",
        "fp32, spinning off, 2 threads",
    ]
    rows = csv.DictReader(bench.report("results", "a.csv").read_text().splitlines())
    assert sorted(row["threads"] for row in rows) == ["1", "2"]
    assert "finished earlier" in cli(*shlex.split(results[0].command)[1:], "--resume").stderr
    assert len(bench.load_results("results")) == 2
    larger = [changed(r, backend__details={"threads": 64}) for r in results]
    pairs = match(cells_of(results), cells_of(larger))
    assert sorted((old.result.threads, new.result.threads) for old, new in pairs) == [(1, 1), (2, 2)]


@pytest.mark.slow
def test_a_device_gives_one_cell_for_what_it_ignores_and_records_none_of_it(fake_gpu):
    devices = [fake_gpu(version="8.2.1"), "cpu"]
    on_gpu, *on_cpu = bench.run(write(TINY), devices=devices, threads=[1, 2], options="aux_streams=1")
    assert (on_gpu.threads, on_gpu.options, [r.threads for r in on_cpu]) == (None, None, [1, 2])
    assert "--threads" not in on_gpu.command and "--option" not in on_gpu.command + on_cpu[0].command
    assert "TensorRT 8.2.1 has no aux_streams, so --option aux_streams changed nothing." in on_gpu.warnings
    assert any("--threads changed nothing" in warning for warning in on_gpu.warnings)


@pytest.mark.slow
def test_caffe_takes_threads(caffe_device):
    results = bench.run(write(TINY), devices="caffe", threads=[1, 999])
    assert [(r.outcome, r.threads) for r in results] == [("pass", 1), ("pass", 999)]
    assert any("more than the device's" in warning for warning in results[1].warnings)


@pytest.mark.slow
def test_tensorrt_builds_with_its_settings_and_caches_each_engine_apart(fake_gpu):
    flags = {"devices": fake_gpu(), "precisions": ["fp32", "fp16"], "streams": 2}
    bench.run(write(TINY), **flags)
    chosen = {"workspace": "1G", "sparsity": True, "aux_streams": 2, "input_layout": "HWC8"}
    wide, half = bench.run(
        write(TINY), **flags, options=chosen | {"input_type": "fp16", "output_type": "fp16"}
    )
    assert wide.status == "unsupported" and "Use --fp16" in wide.reason
    assert (half.outcome, half.engine.cached) == ("pass", False)
    build = last_build()
    assert (build["workspace"], build["aux_streams"], "SPARSE_WEIGHTS" in build["flags"]) == (2**30, 2, True)
    (odd,) = bench.run(write(TINY), devices="gpu", options="output_layout=hwc8")
    assert odd.status == "unsupported" and "no output is" in odd.reason


@pytest.mark.slow
def test_a_plugin_library_is_loaded_and_a_changed_one_builds_anew(fake_gpu):
    import _ctypes

    library = write(Path(_ctypes.__file__).read_bytes(), "plugin.so")
    flags = {"devices": fake_gpu(), "options": "plugins=plugin.so"}
    assert [bench.run(write(TINY), **flags)[0].engine.cached for _ in range(2)] == [False, True]
    library.write_bytes(library.read_bytes() + b"\0")
    assert not bench.run(write(TINY), **flags)[0].engine.cached
    library.write_text("no library")
    assert "plugin.so cannot be loaded" in bench.run(write(TINY), **flags)[0].reason


@given(st.sampled_from(sorted(layouts.LAYOUTS)), st.lists(st.integers(1, 3), min_size=4), st.integers(1, 35))
def test_each_value_lies_where_its_layout_says(name, sizes, channels):
    sides, width, is_split = layouts.LAYOUTS[name]
    shape = (sizes[0], channels, *sizes[1 : 1 + sides])
    values = 1 + np.arange(np.prod(shape)).reshape(shape)
    stored = layouts.packed(values, name)
    assert stored.shape == layouts.stored_shape(shape, name) and stored.sum() == values.sum()
    for n, c, *place in np.ndindex(shape):
        index = (n, c // width, *place, c % width) if is_split else (n, *place, c)
        assert stored[index] == values[(n, c, *place)]
    assert np.array_equal(layouts.unpacked(np.ascontiguousarray(stored), shape, name), values)


@pytest.mark.slow
def test_a_missing_provider_is_an_error_and_nodes_on_the_cpu_are_counted():
    done = cli("run", write(TINY), "--device", "cpu", "--option", "provider=Fancy")
    assert done.returncode == 2 and 'no provider "Fancy"' in done.stderr and "CPUExecution" in done.stderr
    add_device("cloud", {"backend": "onnxruntime", "provider": "azure"})  # it takes no ordinary node
    cloud, plain = bench.run(write(TINY), devices=["cloud", "cpu"])
    fallen, total = cloud.engine.cpu_nodes
    assert cloud.outcome == "pass" and fallen == total > 0 and plain.engine.cpu_nodes is None
    assert f"{total} of {total} nodes fell back from AzureExecutionProvider to the CPU." in cloud.warnings


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"provider": "cuda"}, "not a key of the backend"),
        ({"backend": "pytorch", "chip": "npu"}, "cpu or cuda"),
    ],
)
def test_a_device_s_keys_must_suit_its_backend(keys, said):
    with pytest.raises(bench.BenchError, match=said):
        add_device("it", keys)


@pytest.mark.parametrize(
    ("keys", "flags"),
    [
        ({"backend": "pytorch", "chip": "CUDA"}, {"--gpus all"}),
        ({"backend": "onnxruntime", "provider": "CUDAExecutionProvider"}, {"--gpus all"}),
        ({"backend": "openvino", "chip": "gpu.1"}, {"--device /dev/dri"}),
        ({"backend": "pytorch"}, set()),
    ],
)
def test_a_container_gets_the_chip_that_its_device_names(keys, flags):
    add_device("it", keys | {"docker": "image"})
    command = shlex.join(python_command(find_device("it"), "code"))
    assert {flag for flag in ("--gpus all", "--device /dev/dri") if flag in command} == flags
