"""Load a bundle and call it."""
