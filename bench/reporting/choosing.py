"""Gives the report's controls the figures that they need to pick again within other limits."""

from typing import Any

from bench.analysis.picking.entrants import Entrant, Figure
from bench.analysis.picking.field import Contest
from bench.analysis.picking.runner import Pick
from bench.results.cells import Cell
from bench.results.objections import SEEDED_NOTE, Loss, how_to_train, worded_loss
from bench.results.schema import Result
from bench.results.scoring import CAVEATS, ScoreSet
from bench.results.sizes import sizes_of


def contests_of(pick: Pick) -> list[Contest]:
    """Returns a contest for each task and data set, starting with the one that `pick` decided."""
    field, first = pick.field, pick.contest
    tasks = sorted(field.tasks, key=lambda task: task != first.task)
    return [
        contest
        for task in tasks
        for contest in [field.on(task, s) for s in field.sets[task]] or [field.on(task, None)]
    ]


def controls_of(pick: Pick, results: list[Result]) -> dict[str, Any]:
    """Returns what templates/pick.js reads. Contests refer to cells by their index in `cells`."""
    rows = {id(result): number for number, result in enumerate(results, 1)}
    field = pick.field
    places = {cell: index for index, cell in enumerate(field.costs)}

    def described(cell: Cell) -> dict[str, Any]:
        evidence = cell.evidence
        strictest = evidence.losses(max_drop=0)
        facts = {
            "name": f"{cell.title} on {cell.device}",
            "device": cell.setup.name,
            "row": rows[id(cell.result)],
            "costs": _figures(field.costs[cell]),
            "training": cell.is_seeded and how_to_train(cell.result),
            "losses": [loss.reason for loss in evidence.losses()],
            "drop": strictest and evidence.drop,
            # What is said of it under a limit that it misses. pick.js adds the limit itself.
            "loss": [worded_loss(o.data) if isinstance(o, Loss) else o.reason for o in strictest],
        }
        return {key: value for key, value in facts.items() if value}

    def scored(entrant: Entrant, scores: ScoreSet | None) -> list[object]:
        if not (scores and (score := scores.scores.get(entrant.cell))):
            return []
        source = score.source if isinstance(score.source, str) else rows[id(score.source)]
        return [_figure(entrant.figures["score"]), source]

    return {
        "cells": list(map(described, field.costs)),
        "barred": [
            [
                f"{cell.title} on {cell.device}",
                cell.setup.name,
                rows[id(cell.result)],
                field.task_of[cell],
                reason,
            ]
            for cell, reason in field.barred.items()
        ],
        "seeded": SEEDED_NOTE,
        "contests": [
            {
                "task": contest.task,
                "title": contest.scores.title if contest.scores else None,
                "caveat": CAVEATS[contest.scores.basis] if contest.scores else None,
                "scales": {kind: vars(scale) for kind, scale in contest.scales.items()},
                "entrants": [[places[one.cell], *scored(one, contest.scores)] for one in contest.entrants],
                "weighsSizes": contest.weighs_sizes,
                "sizes": [
                    [places[cell], size]
                    for cell, size in sizes_of([e.cell for e in contest.entrants]).items()
                ],
            }
            for contest in contests_of(pick)
        ],
    }


def _figures(figures: dict[str, Figure]) -> dict[str, list[object]]:
    return {kind: _figure(figure) for kind, figure in figures.items()}


def _figure(figure: Figure) -> list[object]:
    # JSON has no infinity, which only a damaged result could lead to.
    value, reach = (min(number, 1e308) for number in (figure.value, figure.reach))
    paired = [figure.pairing, figure.paired_reach] if figure.pairing else []
    return [value, figure.text, float(f"{reach:.6g}"), *paired]
