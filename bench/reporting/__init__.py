"""Writes the report in each of its formats. It reads only results, so it needs no GPU and no weights."""
