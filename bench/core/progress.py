"""How long jobs report their progress."""

from collections.abc import Callable

Progress = Callable[[int, int], None]  # is called with how much is done, and the total
