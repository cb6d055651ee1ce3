from dataclasses import replace

import pytest

import bench
from bench.cli.results import print_results
from tests.support.made_up import made_up


@pytest.mark.parametrize(("int8_ms", "is_said"), [(1.5, True), (1.01, False), (0.7, False)])
def test_the_table_and_the_report_say_where_int8_loses(capsys, tmp_path, int8_ms, is_said):
    times = {"fp32": 3, "fp16": 1, "int8": int8_ms}
    results = [replace(made_up("net", ms), precision=precision) for precision, ms in times.items()]
    print_results(results, [tmp_path], stderr=False)
    texts = [
        capsys.readouterr().out,
        *(bench.report(results, name).read_text() for name in ("r.html", "r.md")),
    ]
    assert ["int8 is slower than fp16" in text for text in texts] == [is_said] * 3
