"""The plan and tune stages: which tasks to tune, and the search for their fastest schedules."""
