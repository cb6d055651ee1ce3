"""The host's side of a backend: checks what it supports, sends it graphs, and names its engines' layers."""
