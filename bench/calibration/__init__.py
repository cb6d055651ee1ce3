"""Finds the range of each tensor for 8 bits, and the layers that are better left out."""
