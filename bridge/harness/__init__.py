"""The loop that turns a task into tool calls, and their evidence into a verdict."""
