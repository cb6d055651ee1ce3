"""Runs an application, which is the user's own `bench.Pipeline` of networks and Python functions."""
