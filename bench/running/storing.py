"""Saves a study's results with the state of the user's work, and finds those that --resume may keep."""

import re
import subprocess
from dataclasses import replace

from bench.precision.targets import Target
from bench.results.schema import Result
from bench.results.sharing import shareable
from bench.results.store import load_results, save_result
from bench.running.checking import why_unproven
from bench.running.planned_cell import Cell
from bench.study.model import Study

# Untracked files are left out, since the results themselves are usually among them.
_STATUS = ("git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no")
_TIMEOUT_SECONDS = 10


class Store:
    def __init__(self, study: Study) -> None:
        self.study = study
        self._commit, self._has_changes = _git_state()
        # An unreadable file is skipped, so its cell is measured again.
        is_resumed = study.resume and study.out.is_dir()
        earlier = load_results(study.out, on_skip=lambda message: None) if is_resumed else []
        self._newest = {result.cell_sha256: result for result in earlier}

    def finished(self, cell: Cell) -> list[Result]:
        """Returns a cell's results if it has them all, since those of a range must be of one engine."""
        found = list(map(self._finished, cell.at_each_size()))
        results = [result for result in found if result]
        is_one_engine = len({result.engine.sha256 for result in results}) == 1
        return results if is_one_engine and len(results) == len(found) else []

    def _finished(self, cell: Cell) -> Result | None:
        result = self._newest.get(cell.sha256)
        # The device's name may now lead to the board that an emulator stood in for.
        if not result or result.status != "ok" or result.device.is_emulated:
            return None
        # A pass that this run would not give is not kept, whichever release or --max-drop gave it.
        data, limit = result.accuracy.data, cell.drop_limit
        is_past_the_limit = data and limit is not None and (data.drop or 0) > limit
        target = Target(quantized_as="cpu" if result.device.is_cpu else "flags")
        is_unproven = result.outcome == "pass" and why_unproven(cell, result, target)
        return None if is_past_the_limit or is_unproven else result

    def keep(self, result: Result) -> Result:
        """Saves a result, and returns it as it is stored."""
        result = shareable(
            replace(
                result,
                label=self.study.label or None,
                commit=self._commit,
                has_uncommitted_changes=self._has_changes,
            )
        )
        # An unsupported cell is cheap to try again, but its result should not be saved twice.
        before = self._newest.get(result.cell_sha256)
        if before and before.status == result.status == "unsupported" and before.reason == result.reason:
            return before
        save_result(result, self.study.out)
        return result


def _git_state() -> tuple[str | None, bool | None]:
    """Returns the working folder's commit, if it has one, and whether anything has changed since."""
    try:
        status = subprocess.run(_STATUS, capture_output=True, timeout=_TIMEOUT_SECONDS).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None, None
    if not (found := re.search(rb"^# branch\.oid ([0-9a-f]+)$", status, re.MULTILINE)):
        return None, None
    return found[1].decode(), any(not line.startswith(b"#") for line in status.splitlines())
