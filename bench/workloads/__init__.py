"""Finds and loads workloads, from packages or from users' own network files."""
