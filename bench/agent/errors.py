class Failure(Exception):
    """Something went wrong that the message explains in full."""


class Unsupported(Failure):
    """The net is sound, and this runtime cannot run it."""
