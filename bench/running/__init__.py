"""Plans the cells of a run, and measures them."""
