"""Each module loads one kind of source as a `Network`."""
