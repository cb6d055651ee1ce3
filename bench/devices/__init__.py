"""The host's side of a device: reading devices.toml, launching the agent and communicating with it."""
