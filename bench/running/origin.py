"""Records which state of the user's work a run belongs to, for `bench history`."""

import re
import subprocess
from dataclasses import dataclass, replace
from typing import Self

from bench.results.schema import Result
from bench.results.sharing import shareable

# Untracked files are left out, since the results themselves are usually among them.
_STATUS = ("git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no")
_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class Origin:
    label: str | None = None
    commit: str | None = None
    has_uncommitted_changes: bool | None = None

    @classmethod
    def here(cls, label: str | None) -> Self:
        """Returns the label with the working folder's git commit, if it has one."""
        label = label and label.encode(errors="replace").decode()  # a shell can pass bytes that are not text
        try:
            status = subprocess.run(_STATUS, capture_output=True, timeout=_TIMEOUT_SECONDS).stdout
        except (OSError, subprocess.TimeoutExpired):
            return cls(label)
        if not (found := re.search(rb"^# branch\.oid ([0-9a-f]+)$", status, re.MULTILINE)):
            return cls(label)
        return cls(label, found[1].decode(), any(not line.startswith(b"#") for line in status.splitlines()))

    def stamped(self, result: Result) -> Result:
        """Returns the result as it is stored."""
        return shareable(replace(result, **vars(self)))
