"""The values that a net is run on, where plain noise would be wrong."""
