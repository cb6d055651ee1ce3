"""Devices: devices.toml, launchers, and the link to an agent."""
