"""The file beside the tables. Their version stands here, so that users may rewrite a table."""

from tunemill.records import Record

MANIFEST_FILE = "manifest.json"


class ReportManifest(Record):
    FORMAT = "tunemill-report"

    unexpected_failures: tuple[str, ...]
    """One line for each model that did not pass and was not expected to fail."""
    summary: tuple[dict[str, str], ...]
    """The table for the terminal."""
