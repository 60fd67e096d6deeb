"""Comparing numbers: for the accuracy gate, the import check and tuning's check."""
