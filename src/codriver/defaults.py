"""The default of each setting. This module imports nothing, so that `--help` can read it."""

# `codriver setup` tags the image that it builds with this name.
IMAGE = "localhost/codriver-sandbox"
MEMORY = "4g"
DISK_RESERVE = "2g"
NETWORK = "bridge"
ROOM = "main"
HOST = "127.0.0.1"
PORT = 7700
# The turn budgets of a small model and of a capable one.
MAX_TURNS = 8
CAPABLE_MAX_TURNS = 50
# The largest value that `max_turns` accepts.
MAX_TURNS_LIMIT = 1000
PARALLEL_TASKS_LIMIT = 8
# Timeouts are in seconds.
COMMAND_TIMEOUT = 600
MAX_COMMAND_TIMEOUT = 4 * 3600
MODEL_TIMEOUT = 600
APPROVAL_TIMEOUT = 1800
