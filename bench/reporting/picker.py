"""Gives the report's controls the figures that they need to pick again within other limits."""

from collections.abc import Sequence
from typing import Any

from bench.analysis.picking.candidates import Candidate, CandidateGroup, Estimate
from bench.analysis.picking.limits import DROP, LIMIT_OPTIONS, SCORE
from bench.analysis.picking.runner import Pick
from bench.results.cells import StoredCell
from bench.results.comparable import sizes_of
from bench.results.figures import Figure
from bench.results.objections import SEEDED_NOTE, LosesAccuracy, how_to_train, worded_loss
from bench.results.schema import Result
from bench.results.scoring import CAVEATS, ScoreSet


def picker_data(pick: Pick, results: list[Result], figures: Sequence[Figure]) -> dict[str, Any]:
    """Returns what templates/pick.js reads. Groups refer to cells by their index in `cells`."""
    pool, names = pick.field, [figure.name for figure in figures]
    rows = {id(result): number for number, result in enumerate(results, 1)}
    places = {cell: index for index, cell in enumerate(pool.estimates)}

    def cell_data(cell: StoredCell) -> dict[str, Any]:
        evidence = cell.evidence
        strictest = evidence.losses(max_drop=0)
        facts = {
            "name": cell.full_title,
            "device": cell.setup.name,
            "row": rows[id(cell.result)],
            "estimates": {name: _estimate_data(own) for name, own in pool.estimates[cell].items()},
            "training": how_to_train(cell.result) if cell.is_seeded else None,
            "losses": [loss.reason for loss in evidence.losses()],
            "drop": evidence.drop if strictest else None,
            # What is said of it under a limit that it misses. pick.js adds the limit itself.
            "loss": [worded_loss(o.data) if isinstance(o, LosesAccuracy) else o.reason for o in strictest],
        }
        return {key: value for key, value in facts.items() if value}

    def candidate_data(candidate: Candidate, scores: ScoreSet | None) -> list[object]:
        if not (scores and SCORE in candidate.figures):
            return [places[candidate.cell]]
        source = scores.scores[candidate.cell].source
        score = _estimate_data(candidate.figures[SCORE])
        return [places[candidate.cell], score, source if isinstance(source, str) else rows[id(source)]]

    def group_data(group: CandidateGroup) -> dict[str, Any]:
        sizes = sizes_of([candidate.cell for candidate in group.candidates])
        return {
            "task": group.task,
            "title": group.scores.title if group.scores else None,
            "caveat": CAVEATS[group.scores.basis] if group.scores else None,
            "figures": {name: _figure_data(group.scales[name]) for name in (SCORE, *names)},
            "candidates": [candidate_data(candidate, group.scores) for candidate in group.candidates],
            "weighsSizes": group.weighs_sizes,
            "sizes": [[places[cell], size] for cell, size in sizes.items()],
        }

    tasks = sorted(pool.tasks, key=lambda task: task != pick.contest.task)
    groups = [pool.group(task, scores) for task in tasks for scores in pool.sets[task] or (None,)]
    return {
        "goals": [SCORE, *(figure.name for figure in figures if figure.is_goal)],
        "limits": {name: LIMIT_OPTIONS[name].title for name in (*names, SCORE, DROP)},
        "cells": list(map(cell_data, pool.estimates)),
        "barred": [
            [cell.full_title, cell.setup.name, rows[id(cell.result)], pool.task_of[cell], reason]
            for cell, reason in pool.barred.items()
        ],
        "seeded": SEEDED_NOTE,
        "groups": list(map(group_data, groups)),
    }


def _figure_data(figure: Figure) -> dict[str, object]:
    return {name: getattr(figure, name) for name in ("noun", "suffix", "is_higher_better", "why_missing")}


def _estimate_data(estimate: Estimate) -> list[object]:
    # JSON has no infinity, which only a damaged result could lead to.
    value, margin = (min(number, 1e308) for number in (estimate.value, estimate.margin))
    paired = [estimate.pairing, estimate.paired_margin] if estimate.pairing else []
    return [value, estimate.text, float(f"{margin:.6g}"), *paired]
