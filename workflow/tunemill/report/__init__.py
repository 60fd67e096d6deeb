"""The report stage: tables, a summary and a page."""
