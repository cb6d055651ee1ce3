class Failure(Exception):
    """An expected error whose message is a complete explanation for the user."""


class Unsupported(Failure):
    """The network is valid, but this runtime cannot run it."""
