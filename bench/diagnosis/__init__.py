"""Finds the layer at which a device, or a second Caffe definition, diverges from the reference."""
