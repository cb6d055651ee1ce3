"""Converts a model that generates into the form that each runtime decodes fastest from."""
