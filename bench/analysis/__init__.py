"""`bench compare`: what changed between two sets of results."""
