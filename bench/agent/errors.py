class Failure(Exception):
    """Something went wrong that the message explains in full."""
