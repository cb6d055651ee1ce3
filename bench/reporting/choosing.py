"""Gives the report's controls the figures that they need to pick again within other limits."""

from typing import Any

from bench.analysis.picking.entrants import Figure
from bench.analysis.picking.field import Contest
from bench.analysis.picking.runner import Pick
from bench.results.schema import Result
from bench.results.scoring import CAVEATS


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
    costs = pick.field.costs
    places = {cell: index for index, cell in enumerate(costs)}
    return {
        "cells": [
            [f"{cell.title} on {cell.device}", cell.setup.name, rows[id(cell.result)], _figures(own)]
            for cell, own in costs.items()
        ],
        "contests": [
            {
                "task": contest.task,
                "title": contest.scores.title if contest.scores else None,
                "caveat": CAVEATS[contest.scores.basis] if contest.scores else None,
                "scales": {kind: vars(scale) for kind, scale in contest.scales.items()},
                "entrants": [
                    [places[entrant.cell], *map(_figure, filter(None, [entrant.figures.get("score")]))]
                    for entrant in contest.entrants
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
