"""The report, in each of its formats. It reads results alone, so it needs no GPU and no weights."""
