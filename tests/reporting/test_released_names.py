"""Users' templates read these names, which docs/reports.md promises them. None may be changed."""

import bench
from tests.support.made_up import made_up

MEMBERS = """
    version load_headings caveats results sweeps diagnoses skipped cells baseline best unranked pick
    pick_controls scored_on metric_columns workload_duels device_duels precision_duels trades without_gain
    loads matrices plots grids charts
"""
CHARTS = "latency precision batch distribution energy layer-time layer-error size"
FILTERS = (
    "significant latency scaled error percent score heading value_of counted details as_json as_items anchor"
)
MACROS = {
    "charts": "bar_rows bars lines bar_charts legend scatter sweep_grid",
    "duels": "timings doubts trade_table",
    "parts": "link badge flags folded",
    "pick": "named answer",
    "tables": "head number duel_table matrix_table result_table",
}
FILES = "parts.js pick.js report.css report.html.j2 report.js"
FACTS = {
    "best.latency.workload, best.throughput.workload, best.energy.workload": "small small small",
    "best.task, best.passing, best.unlike | length, best.odd_ones | length": "classification 3 0 0",
    "duel.cell.workload, duel.base.workload, duel.speed_up, duel.gains.energy": "small alexnet 2.0 3.0",
    "duel.phrases.Speed, duel.top1[0], duel.top1[1], duel.score[0]": "2.00× faster 10 measured 10",
    "duel.metrics.top1.change, duel.unlike | length, duel.phrases['Top-1']": "10 0 +10.0 measured top-1",
    "trade.duel.base.precision, trade.findings.Speed.value, trade.findings.Speed.tone": "fp32 4.0 gain",
    "plot.device, plot.batch, plot.basis, plot.data": "gpu 1 measured 50,000 items of val",
    "point.is_on_front, point.entry.value, point.entry.unit, point.entry.metric": "True 70 % top1",
    "point.entry.cell.latency, point.entry.source.batch, point.entry.interval[0]": "1 1 69.7",
    "point.lines[0], report.charts.latency[0].drawing, report.matrices[0].unlike | length": "M None 0",
    "report.charts.precision[0].bars[0].text, best.latency.result | value_of('top1')": "4.00× 70",
    "pick.field.barred | length, pick.contest.task, pick.contest.scores.basis": "0 classification measured",
    "pick.contest.scales.latency.noun, pick.decision.best.figures.latency.text": "latency 1.00 ms",
}
SUBJECTS = """
{% set best, pick, plot = report.best[0], report.pick, report.plots[0] %}
{% set duel, trade, point = report.workload_duels.gpu[0], report.trades.gpu[0], plot.points[0] %}
"""


def test_a_template_can_read_every_released_name(tmp_path):
    # A missing name is an error as soon as it is used.
    uses = [f"{{% if report.{name} %}}{{% endif %}}" for name in MEMBERS.split()]
    uses += [f"{{% if report.charts['{name}'] %}}{{% endif %}}" for name in CHARTS.split()]
    uses += [f"{{% if '{name}' is not filter %}}no {name}{{% endif %}}" for name in FILTERS.split()]
    for file, names in MACROS.items():
        uses.append(f"{{% import '{file}.html.j2' as file %}}")
        uses += [f"{{% if file.{name} %}}{{% endif %}}" for name in names.split()]
    uses += [f"{{% set unused %}}{{% include '{name}' %}}{{% endset %}}" for name in FILES.split()]
    facts = [f"{{{{ [{names}] | join(' ') }}}}\n" for names in FACTS]
    template = tmp_path / "own.html.j2"
    template.write_text("".join([*uses, SUBJECTS, *facts]))
    results = [
        made_up("alexnet", 2, 60, energy=3),
        made_up("small", 1, 70, energy=1),
        made_up("small", 4, 70, energy=2, precision="fp32"),
    ]
    page = bench.report(results, tmp_path / "report.html", template=template)
    assert page.read_text().strip().splitlines() == list(FACTS.values())
    template.write_text("{% extends 'bench/report.md.j2' %}{% block title %}Nightly{% endblock %}")
    assert (
        bench.report(results, tmp_path / "report.md", template=template).read_text().startswith("# Nightly")
    )
