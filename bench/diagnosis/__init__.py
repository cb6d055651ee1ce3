"""Finds the layer at which a device, or another definition, parts from the reference."""
