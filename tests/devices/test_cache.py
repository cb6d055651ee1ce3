import hashlib
import json
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import bench
from bench.agent import cache
from bench.agent.cache import Cache
from bench.devices.config import find_device
from bench.devices.connection import Connection
from bench.devices.transfers import pieces_of
from tests.support.helpers import TINY, cli, write

pytestmark = pytest.mark.slow

FOLDER = Path(".cache/bench")


def run(device="gpu", **options):
    return bench.run(write(TINY), devices=device, **options)


def kinds():
    listed = json.loads(cli("cache", "--json").stdout)["local"]["entries"]
    return sorted(entry["name"].rpartition(".")[2] for entry in listed)


@given(st.lists(st.binary(max_size=20)))
def test_a_graph_is_cut_into_full_pieces(chunks):
    pieces = [b"".join(piece.payload) for piece in pieces_of(chunks, {}, 7)]
    assert b"".join(pieces) == b"".join(chunks) and {len(piece) for piece in pieces[:-1]} <= {7}


def test_a_graph_is_sent_once_and_again_if_damaged(fake_gpu):
    (first,), (other_effort,) = run(fake_gpu()), run(effort="quick")
    (graph,) = FOLDER.glob("*.graph")
    assert graph.stem == first.workload.graph_sha256 == hashlib.sha256(graph.read_bytes()).hexdigest()
    assert (first.engine.sent_bytes, other_effort.engine.sent_bytes) == (graph.stat().st_size, 0)
    graph.write_bytes(graph.read_bytes()[:-1])
    assert run(effort="max")[0].engine.sent_bytes == first.engine.sent_bytes


def test_a_graph_that_was_checked_is_sent_again_if_it_is_deleted():
    sha256 = hashlib.sha256(b"graph").hexdigest()
    with Connection(find_device("cpu")) as connection:

        def sent_bytes():
            return connection.store([b"graph"], sha256, "net", lambda done, total: None).sent_bytes

        assert (sent_bytes(), sent_bytes()) == (5, 0)
        (FOLDER / f"{sha256}.graph").unlink()
        assert sent_bytes() == 5


def test_caffe_keeps_its_weights_too(caffe_device):
    (first,), (again,) = run("caffe"), run("caffe")
    assert first.engine.sent_bytes > 0 and (again.engine.sent_bytes, again.outcome) == (0, "pass")


def test_a_stale_or_swapped_engine_is_rebuilt(fake_gpu):
    run(fake_gpu(), batches=[1, 2])
    one, other = FOLDER.glob("*.engine")
    one.write_bytes(other.read_bytes())
    assert sorted((r.engine.cached, r.outcome) for r in run(batches=[1, 2])) == [(0, "pass"), (1, "pass")]
    (result,) = run(fake_gpu(fault="stale-engines"))
    assert (result.engine.cached, result.outcome) == (False, "pass")


def test_pruning_goes_by_age_and_size_and_spares_other_files(fake_gpu):
    run(fake_gpu(), batches=[1, 2])
    mine = [write("mine", FOLDER / name) for name in ("notes.txt", "my.engine", "my.partial")]
    write("half", FOLDER / f"{'a' * 64}.graph.1.partial")
    assert kinds() == ["engine", "engine", "graph", "graph", "timings"]
    os.utime(next(FOLDER.glob("?" * 32 + ".engine")), (0, 0))
    assert "deleted 1 file of" in cli("cache", "prune").stdout
    cli("cache", "prune", "--max-size", 1.5 * next(FOLDER.glob("*.graph")).stat().st_size / 1e9)
    assert kinds() == ["engine", "timings"]
    cli("cache", "--device", "gpu", "prune", "--all")
    assert sorted(FOLDER.iterdir()) == sorted([*mine, FOLDER / "preprocessing"])  # which is the host's


def test_the_longest_unused_graphs_give_way_and_engines_do_not(monkeypatch):
    monkeypatch.setattr(cache, "MAX_GRAPH_BYTES", 250)
    kept = Cache("kept")
    kept.put("e" * 32 + ".engine", bytes(100))
    for age, letter in enumerate("abc"):
        file = kept.create(letter * 64 + ".graph", 100, {})
        file.write(bytes(100))
        file.finish()
        os.utime(f"kept/{letter * 64}.graph", (age, age))
    assert [entry["name"][0] for entry in kept.entries()] == ["b", "c", "e"]
    monkeypatch.setattr(Cache, "free_bytes", lambda _: 10)
    assert "only 0 MB of its disk are free" in kept.put("f" * 32 + ".engine", bytes(100))
    assert [entry["name"][0] for entry in kept.entries()] == ["e"]
