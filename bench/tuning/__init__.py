"""Searches for the fastest engine that is still correct."""
