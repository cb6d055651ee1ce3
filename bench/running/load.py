"""Works out which loads a cell is run under, and writes their figures into its result."""

from collections.abc import Iterator
from dataclasses import asdict, replace

from bench.agent.scenarios.load import PACED
from bench.agent.wire import Fields
from bench.devices.replies import LoadFigures
from bench.results.schema import Result, Scenario
from bench.running.outcome import rounded, warned
from bench.running.request import Extras


def loads_of(extras: Extras) -> Iterator[Fields]:
    """Yields the fields of each request to the agent. With the server scenario, --rate is the server's."""
    is_paced = extras.rate and "server" not in extras.scenarios
    for name in (*extras.scenarios, *[PACED] * bool(is_paced)):
        seconds = extras.seconds_under_load
        yield {"scenario": name, "seconds": seconds, "rate": extras.rate, "deadline_ms": extras.deadline_ms}


def loaded(result: Result, name: str, figures: LoadFigures) -> Result:
    fields: Fields = {key: rounded(v) if isinstance(v, float) else v for key, v in asdict(figures).items()}
    fields["percentiles_ms"] = {rank: rounded(ms) for rank, ms in figures.percentiles_ms.items()}
    found = Scenario(name, throughput=rounded(fields.pop("per_second") * result.batch), **fields)
    return warned(replace(result, scenarios=[*(result.scenarios or ()), found]), _doubt(found))


def _doubt(found: Scenario) -> str | None:
    if found.is_valid is False:
        remedy = "Lower --rate, or raise --deadline or --duration" if found.rate else "Raise --duration"
        return f"LoadGen judges the {found.name} run invalid: {found.reason}. {remedy}."
    if found.missed:
        frames = found.inferences + found.missed
        return f"At {found.rate:g} Hz it missed {found.missed:,} of {frames:,} frames."
    return None
