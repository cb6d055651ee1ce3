"""Implements `bench compare`, which finds what changed between two sets of results."""
