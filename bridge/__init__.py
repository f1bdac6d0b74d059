"""Everything between a chat line and the sandbox."""
