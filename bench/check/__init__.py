"""The check: references, and the verdict on an engine's outputs."""
