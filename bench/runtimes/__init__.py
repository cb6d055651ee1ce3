"""The host's side of a backend: what it can be asked for, what it is sent, and what its layers are called."""
