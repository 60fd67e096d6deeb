"""The plan and tune stages: tasks become trials."""
