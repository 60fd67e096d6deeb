"""The plan, tune and merge stages: tasks become trials, and trials a database."""
