"""A room: its permissions, task scheduler, terminal control and event log."""
