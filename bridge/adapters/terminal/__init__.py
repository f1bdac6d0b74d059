"""The room in a terminal: served there, or joined from there."""
