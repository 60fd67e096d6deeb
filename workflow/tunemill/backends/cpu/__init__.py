"""Our schedules for processors."""
