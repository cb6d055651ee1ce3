"""How a run reports its progress."""

from bench.results.schema import Result


class Observer:
    """Is told how a run goes, on the thread that started it. This one ignores it."""

    def resumed(self, cells: int) -> None:
        """That many were finished earlier, and are not among those planned."""

    def planned(self, cells: int) -> None:
        """A batch sweep adds to the count as it goes."""

    def stage(self, title: str, stage: str) -> None:
        pass

    def device_stage(self, device: str, title: str, stage: str) -> None:
        self.stage(title, stage)

    def device_progress(self, device: str, done: int, total: int) -> None:
        """Within its stage."""

    def device_done(self, device: str, problem: str | None) -> None:
        """`problem` is why it never started."""

    def finished(self, result: Result) -> None:
        pass
