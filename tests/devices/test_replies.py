"""An agent runs on another machine, so nothing that it says is trusted."""

import io
import json
import pickle
import struct
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bench
from bench.agent import frames, wire
from bench.agent.backends.base import Abilities
from bench.devices.config import add_device
from bench.devices.link import AgentLost, Link
from bench.devices.replies import DeclaredAbilities, understood
from tests.support.helpers import TINY, cli, write

pytestmark = pytest.mark.slow


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


def message(header, rest=b""):
    text = header.encode() if isinstance(header, str) else json.dumps(header).encode()
    return io.BytesIO(struct.pack("<Q", len(text)) + text + rest)


@pytest.mark.parametrize(
    "header",
    [
        {"fields": {}, "arrays": [["a", "|O", [1]]], "payload": 0},
        {"fields": {}, "arrays": [["a", "<f4", [2**40, 2**40]]], "payload": 0},
        {"fields": {}, "arrays": [["a", "<f4", ["x", 2**40]]], "payload": 0},
        {"fields": {}, "arrays": [], "payload": -1},
        {"fields": 3},
        '{"fields": {"a": 1e999}, "arrays": [], "payload": 0}',
        pytest.param("[" * 100_000, id="deep"),
    ],
)
def test_what_is_not_plain_data_is_refused(header):
    with pytest.raises(wire.Garbled):
        wire.receive(message(header, pickle.dumps(Trap())))
    assert not Path("sprung").exists()


ODD = st.sampled_from(
    [
        "../../escaped",
        "/tmp/escaped",
        "\x1b[2J",
        "\ud800",
        "inf",
        "",
        -1,
        0,
        10**400,
        1e308,
        None,
        True,
        [],
        {},
    ]
)


def leaves(value):
    for key in list(value) if isinstance(value, dict) else range(min(2, len(value))):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from leaves(value[key])


def test_no_odd_field_escapes_the_folder_or_breaks_a_result(fake_gpu, monkeypatch, tmp_path):
    """Replays a real exchange with one field changed."""
    ask, replies = Link.request, {}

    def record(link, name, *arguments, **fields):
        reply = ask(link, name, *arguments, **fields)
        replies.setdefault(name, reply)
        return reply

    monkeypatch.setattr(Link, "request", record)
    workload = bench.load_workload("squeezenet1.1")
    assert bench.run(workload, devices=fake_gpu(env="FAKE_NVML=hot"), out="a/b/out")[0].outcome == "pass"
    monkeypatch.setattr(Link, "__init__", lambda *_: None)
    monkeypatch.setattr(Link, "close", lambda _: None)
    before = set(tmp_path.rglob("*"))

    @settings(max_examples=200)
    @given(st.randoms(use_true_random=False), ODD)
    def replay(random, odd):
        fields = json.loads(json.dumps({name: reply.fields for name, reply in replies.items()}))
        holder, key = random.choice([leaf for reply in fields.values() for leaf in leaves(reply)])
        holder[key] = odd
        Link.request = lambda _, name, *a, **k: replies[name]._replace(fields=fields[name])
        with suppress(bench.BenchError):
            bench.run(workload, devices="gpu", out="a/b/out")

    replay()
    made = set(tmp_path.rglob("*")) - before
    assert {path.parent for path in made} == {tmp_path / "a/b/out"}
    results = bench.load_results("a/b/out", on_skip=pytest.fail)
    assert {"ok", "failed"} <= {result.status for result in results}
    assert bench.report([result for result in results if result.device.details == results[0].device.details])


@pytest.mark.parametrize(
    "change",
    [
        {"name": "x" * 4001},
        {"kind": "../gpu"},
        {"opset": 10},
        {"dla_cores": -1},
        {"dla_cores": 2**63},
        {"weight_bits": 6},
        {"quantized_as": "any"},
        {"rewrites": ["unknown"]},
        {"precisions": "fp32"},
        {"options": ["x" * 4001]},
        {"checks": [["a topic with no text"]]},
        {"refusals": {"fp16": 3}},
        {"details": {"nested": {}}},
        {"has_streams": None},
    ],
)
def test_each_ability_is_held_to_its_type_and_its_limits(change):
    declared = json.loads(json.dumps(Abilities("it", "1")._asdict()))
    assert understood(DeclaredAbilities, declared).opset == 13
    with pytest.raises(AgentLost, match=next(iter(change))):
        understood(DeclaredAbilities, declared | change)


def test_a_stream_of_noise_is_named_and_cannot_steer_the_terminal():
    write(
        f"import sys; sys.stdout.buffer.write({frames.GREETING!r} + {pickle.dumps(Trap())!r} * 9)",
        "noise.py",
    )
    add_device("noisy", {"launch": f"{sys.executable} noise.py"})
    add_device("rude", {"launch": "sh -c 'printf \"\\033[2Jgone\" >&2' --"})
    done = cli("run", write(TINY), "--device", "noisy", "--device", "rude")
    assert done.returncode == 2 and "not understood" in done.stderr and "?[2Jgone" in done.stderr
    assert not Path("sprung").exists()
