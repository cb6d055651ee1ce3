"""Holds what the user asks of a run, whether in flags, in Python or in a study file."""
