"""The peers. Each is a script with nothing of bench in it, which prints its milliseconds as JSON."""
