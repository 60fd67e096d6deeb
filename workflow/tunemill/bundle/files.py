"""A bundle's file names that the workflow needs. They are apart so that it imports no NumPy."""

MANIFEST_FILE = "manifest.json"
CHECKS_FILE = "checks.json"
"""The one file that changes after compile, and so has no checksum."""
