"""Where trials are kept: journals, and the MetaSchedule database that they are merged into."""
