"""Runs MLPerf's scenarios through its own LoadGen, which sends the queries and gives the verdict.

A query is one inference of the engine's whole batch, with the copies to and from the device.
"""

import importlib
import importlib.util
import json
import os
import queue
import tempfile
import threading
from typing import Any, List, Optional

from ..backends.base import Engine
from ..wire import Fields

MAX_QUERIES = 2 * 10**6  # LoadGen makes every query before it starts
_MODULE, _LOG_MARK = "mlperf_loadgen", ":::MLLOG "
_NAMES = {"single-stream": "SingleStream", "offline": "Offline", "server": "Server"}
# LoadGen's statistics need this many queries for the 90th and the 99th percentile.
_LEAST_QUERIES = {"single-stream": 64, "offline": 1, "server": 460}
_LONGEST = 6  # a test may go on for this many times its duration to reach that count
_SHARE_OF_CAPACITY = 0.5
_TIGHTEST_DEADLINE_MS, _DEADLINE_IN_LATENCIES = 15.0, 10
_OFFLINE_MARGIN = 1.1
# The first criterion that is not met is given as the reason, since it tends to cause the later ones.
_CRITERIA = {
    "result_perf_constraints_met": "the 99th percentile is past the deadline",
    "result_min_duration_met": "it ended too soon",
    "result_min_queries_met": "it had too few queries",
    "early_stopping_met": "it had too few timely queries to be sure of its percentile",
}
PERCENTILES = (50, 90, 95, 99)


def is_installed() -> bool:
    return importlib.util.find_spec(_MODULE) is not None


def run(
    engine: Engine,
    name: str,
    latency_ms: float,
    seconds: float,
    rate: Optional[float] = None,
    deadline_ms: Optional[float] = None,
) -> Fields:
    """`latency_ms` is the usual time of a query. `rate` and `deadline_ms` apply to the server scenario."""
    loadgen, capacity = importlib.import_module(_MODULE), 1000 / latency_ms
    test = loadgen.TestSettings()
    test.scenario = getattr(loadgen.TestScenario, _NAMES[name])
    test.mode = loadgen.TestMode.PerformanceOnly
    test.min_duration_ms, test.min_query_count = int(1000 * seconds), _LEAST_QUERIES[name]
    test.max_duration_ms = _LONGEST * test.min_duration_ms
    most = MAX_QUERIES / seconds
    # LoadGen makes queries by this estimate, and the test ends early if they run out.
    test.single_stream_expected_latency_ns = int(1e9 / min(most, 2 * capacity))
    test.offline_expected_qps = min(most, _OFFLINE_MARGIN * capacity)
    arrivals = {}
    if name == "server":
        rate = rate or float(f"{min(most, _SHARE_OF_CAPACITY * capacity):.3g}")
        deadline_ms = deadline_ms or round(max(_TIGHTEST_DEADLINE_MS, _DEADLINE_IN_LATENCIES * latency_ms))
        arrivals = {"rate": rate, "deadline_ms": deadline_ms}
        test.server_target_qps, test.server_target_latency_ns = rate, int(1e6 * deadline_ms)
        test.server_max_async_queries = max(2, int(capacity * seconds))  # ends a test that is overloaded
    log = _test(loadgen, engine, test, is_server=name == "server")
    if name == "offline" and not log["result_min_duration_met"]:  # it was faster than the estimate
        test.offline_expected_qps = min(most, _OFFLINE_MARGIN * log["result_samples_per_second"])
        log = _test(loadgen, engine, test, is_server=False)
    return dict(_figures(log, name), **arrivals)


def _figures(log: Fields, name: str) -> Fields:
    is_valid = log["result_validity"] == "VALID"
    unmet = (text for key, text in _CRITERIA.items() if log.get(key) is False)
    rates = (
        "result_samples_per_second",
        "result_completed_samples_per_sec",
        "result_qps_with_loadgen_overhead",
    )
    per_second = next(log[key] for key in rates if key in log)
    ranks = () if name == "offline" else PERCENTILES  # offline, all the queries arrive at once
    return {
        "loadgen": str(log["loadgen_version"]).partition(" ")[0],
        "is_valid": is_valid,
        "reason": None if is_valid else next(unmet, "it gave no reason"),
        "inferences": log["inferences"],
        "seconds": log["inferences"] / per_second,
        "per_second": per_second,
        "percentiles_ms": {
            f"p{rank}": log[f"result_{rank:.2f}_percentile_latency_ns"] / 1e6 for rank in ranks
        },
    }


def _test(loadgen: Any, engine: Engine, test: Any, is_server: bool) -> Fields:
    """Runs one test, and returns the entries of LoadGen's log."""
    failures: List[BaseException] = []
    waiting: "queue.Queue[Any]" = queue.Queue()
    count = 0

    def answer(samples: Any) -> None:
        nonlocal count
        for sample in samples:
            try:
                if not failures:
                    engine.round_trip()
            except Exception as error:  # LoadGen would abort the process, or wait for ever
                failures.append(error)
            count += 1
            loadgen.QuerySamplesComplete([loadgen.QuerySampleResponse(sample.id, 0, 0)])

    system = loadgen.ConstructSUT(waiting.put if is_server else answer, lambda: None)
    library = loadgen.ConstructQSL(1, 1, lambda samples: None, lambda samples: None)
    with tempfile.TemporaryDirectory() as folder:
        logs = loadgen.LogSettings()
        logs.enable_trace, logs.log_output.outdir = False, folder

        def start() -> None:
            try:
                # By default, a file named audit.config in the working folder would change the test.
                loadgen.StartTestWithLogSettings(system, library, test, logs, os.path.join(folder, "none"))
            finally:
                waiting.put(None)

        if is_server:
            # This thread owns the CUDA context, so it answers while queries go on arriving from another.
            threading.Thread(target=start, daemon=True).start()
            for samples in iter(waiting.get, None):
                answer(samples)
        else:
            start()
        loadgen.DestroyQSL(library)
        loadgen.DestroySUT(system)
        if failures:
            raise failures[0]
        with open(os.path.join(folder, "mlperf_log_detail.txt"), encoding="utf-8") as file:
            entries = [json.loads(line[len(_LOG_MARK) :]) for line in file if line.startswith(_LOG_MARK)]
    return dict({entry["key"]: entry["value"] for entry in entries}, inferences=count)
