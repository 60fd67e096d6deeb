"""The files of a bundle that the workflow names before it may import NumPy."""

MANIFEST_FILE = "manifest.json"
CHECKS_FILE = "checks.json"
"""The one file that changes after compile, and so has no checksum."""
