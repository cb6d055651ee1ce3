"""Tuning a model that generates: the search's decisions on made-up figures, and one real search."""

from pathlib import Path

import pytest

import bench
from bench.core.errors import BenchError
from bench.devices.connection import Connection
from bench.running.plan import load_workloads, plan_study
from bench.study.files import studies_of
from bench.tuning.goals import Aim, Judge
from bench.tuning.search import GenerationSpace, Search
from tests.support.generators import saved_generator
from tests.support.made_up import generating

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("torch")]
# By precision and settings: tokens a second, ms to the first token, and the loss in percent.
FIGURES = {
    "fp32": (20, 100, 0),
    "int8": (50, 150, 0.2),
    "int4": (90, 300, 8),
    "int4 scheme=fine": (70, 300, 0.8),
    "int4 group_size=128": (99, 300, 12),
    "int4 group_size=128 scheme=fine": (80, 300, 3),
}


@pytest.mark.parametrize(
    ("aim", "given", "winner"),
    [
        (Aim("tokens"), {}, "int4 scheme=fine"),
        (Aim("tokens", max_drop=0.5), {}, "int8"),
        (Aim("tokens", max_drop=20), {}, "int4 group_size=128"),
        (Aim("tokens"), {"precisions": ("fp32", "int8")}, "int8"),
        (Aim("first-token"), {}, "fp32"),
    ],
)
def test_the_fastest_scheme_that_keeps_the_quality_wins(aim, given, winner):
    (study,) = studies_of(saved_generator(), {"devices": "cpu", "threads": 1} | given)
    default = plan_study(study, *load_workloads([study]))[0]
    with Connection(default.device) as connection:
        real = connection.description
        found = real._replace(
            generation_precisions=("fp32", "int8", "int4"),
            generation_tunings={"int4": ("scheme=fine", "group_size=128")},
        )
    vars(found).update(vars(real))

    def name_of(cell):
        return " ".join([cell.precision, *cell.options.settings])

    def measure(cell, has_a_chance):
        assert cell.batch == 1
        rate, first_ms, loss = FIGURES[name_of(cell)]
        return generating(
            "a", rate, first_ms=first_ms, loss=loss, precision=cell.precision, options=cell.options.further
        )

    search = Search(GenerationSpace(default, study, found, aim.figure, None), Judge(aim), measure)
    search.start()
    search.climb()
    assert name_of(search.best.cell) == winner


def test_a_real_search_scores_its_winner_and_gives_its_command():
    Path("text.txt").write_text("Some words to score it on, which need not be many.")
    folder = saved_generator(with_weights=True)
    sizes = {"prompt_tokens": 9, "new_tokens": 8, "threads": 1, "device": "cpu"}
    found = bench.tune(folder, data="text.txt", limit=1, precisions=["fp32", "int8"], max_drop=50, **sizes)
    assert (found.goal, found.ended) == ("tokens", "complete")
    assert {result.precision for result in found.tried} == {"fp32", "int8"}
    assert "--prompt-tokens 9 --new-tokens 8" in found.best.command and "bits_per_byte" in found.best.metrics
    with pytest.raises(BenchError, match="Use --goal tokens"):
        bench.tune(folder, goal="throughput", **sizes)
    with pytest.raises(BenchError, match="one value for each --dim, --prompt-tokens"):
        bench.tune(folder, **sizes | {"prompt_tokens": [4, 8]})
