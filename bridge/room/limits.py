"""Size and rate limits on what a member submits."""

from codriver.bridge.harness.task import decode_text
from codriver.bridge.room.permissions import RefusedError

MAX_MESSAGE_CHARACTERS = 8000
MAX_NAME_CHARACTERS = 32
MAX_NOTES_CHARACTERS = 8000
MAX_QUEUED_TASKS = 20
MAX_PENDING_QUESTIONS = 4
MAX_KEYSTROKE_BYTES = 64 * 1024
MAX_FILE_BYTES = 100 * 1024 * 1024
MESSAGE_BURST = 20
MESSAGES_PER_SECOND = 2
# How long a driver may be disconnected, as in a reload, before the keyboard is released.
DRIVER_TIMEOUT_SECONDS = 30

MESSAGE_TOO_LONG = f"A message holds at most {MAX_MESSAGE_CHARACTERS} characters."
FILE_TOO_LARGE = f"A file may hold {MAX_FILE_BYTES >> 20} MB. Use `codriver sandbox cp`."


def validate_message(text: str) -> str:
    if len(text := decode_text(text, "the message")) > MAX_MESSAGE_CHARACTERS:
        raise RefusedError(MESSAGE_TOO_LONG)
    return text
