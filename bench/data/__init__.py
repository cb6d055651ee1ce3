"""Finds labelled data, and turns it into a network's input."""
