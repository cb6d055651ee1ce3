"""Labelled data: finding it, and turning it into a net's input."""
