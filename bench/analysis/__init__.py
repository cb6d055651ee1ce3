"""Draws conclusions from stored results, for `bench compare`, `bench pick` and `bench history`."""
