"""Where models come from: their sources, entries, lists and weights."""
