"""The HTML report. It reads results alone, so it needs no GPU and no weights."""
