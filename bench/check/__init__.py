"""Finds a reference's outputs, and checks an engine's outputs against them."""
