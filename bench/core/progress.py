"""The callback type through which long jobs report their progress."""

from collections.abc import Callable

Progress = Callable[[int, int], None]  # called with the amount done and the total
