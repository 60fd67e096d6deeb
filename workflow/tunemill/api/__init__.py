"""`tunemill.optimize`, `tunemill.wrap` and `tunemill.read_results`."""
