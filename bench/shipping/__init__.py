"""Writes out what a user ships: the engine that was timed, or a graph at some precision."""
