"""Finds the cells that an earlier run into the same folder has finished, for `--resume`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Self

from bench.results.schema import Result
from bench.results.store import load_results
from bench.running.data_pass import why_unproven
from bench.running.plan import Cell


class Earlier:
    def __init__(self, results: Iterable[Result] = ()) -> None:
        self._newest = {result.cell_sha256: result for result in results}

    @classmethod
    def in_folder(cls, folder: Path) -> Self:
        # An unreadable file is skipped, so its cell is measured again.
        return cls(load_results(folder, on_skip=lambda _: None) if folder.is_dir() else ())

    def finished(self, cell: Cell) -> Result | None:
        result = self._newest.get(cell.sha256)
        if not result or result.status != "ok":
            return None
        # A pass that this run would not give is not kept, whichever release or --max-drop gave it.
        data, limit = result.accuracy.data, cell.drop_limit
        is_past_the_limit = data and limit is not None and (data.drop or 0) > limit
        is_unproven = result.outcome == "pass" and why_unproven(cell, result)
        return None if is_past_the_limit or is_unproven else result

    def same_refusal(self, result: Result) -> Result | None:
        """Returns the earlier result if the cell was unsupported for the same reason, or else None.

        An unsupported cell is cheap to try again, but its result should not be saved twice.
        """
        before = self._newest.get(result.cell_sha256)
        is_same = before and (before.status, before.reason) == (result.status, result.reason)
        return before if is_same and result.status == "unsupported" else None
