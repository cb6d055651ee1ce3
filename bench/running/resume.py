"""What an earlier run into the same folder has finished."""

from collections.abc import Iterable
from pathlib import Path
from typing import Self

from bench.results.schema import Result
from bench.results.store import load_results
from bench.running.plan import Cell


class Earlier:
    def __init__(self, results: Iterable[Result] = ()) -> None:
        self._newest = {result.cell_sha256: result for result in results}

    @classmethod
    def in_folder(cls, folder: Path) -> Self:
        # A file that cannot be read is a cell that is missing.
        return cls(load_results(folder, on_skip=lambda _: None) if folder.is_dir() else ())

    def finished(self, cell: Cell) -> Result | None:
        result = self._newest.get(cell.sha256)
        return result if result and result.status == "ok" else None

    def same_refusal(self, result: Result) -> Result | None:
        """An unsupported cell costs nothing to ask about again, but is not filed twice."""
        before = self._newest.get(result.cell_sha256)
        is_same = before and (before.status, before.reason) == (result.status, result.reason)
        return before if is_same and result.status == "unsupported" else None
