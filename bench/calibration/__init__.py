"""Finds each tensor's range for 8-bit quantisation, and the layers that are best left unquantised."""
