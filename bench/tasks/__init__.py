"""A task turns data into a net's named inputs, and its outputs into named metrics."""
