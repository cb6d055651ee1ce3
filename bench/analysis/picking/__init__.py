"""Implements `bench pick`, which names the best configuration within the user's limits."""
