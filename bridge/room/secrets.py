"""`/secret` and `/redact`. Values live only in this process's memory and in the sandbox."""

import asyncio
import re
from collections.abc import Sequence

from codriver.bridge.room.core import RoomCore
from codriver.bridge.room.event_store import StoreError
from codriver.bridge.room.events import Member, Noted, SecretChanged
from codriver.bridge.room.permissions import OWNER, RefusedError
from codriver.bridge.room.redaction import redact_value
from codriver.bridge.room.scheduler import TaskScheduler
from codriver.sandbox.redaction import Redactor, format_placeholder

REDACTED_PLACEHOLDER = "[redacted]"
MIN_SECRET_LENGTH = 6
MIN_REDACTED_LENGTH = 4
MAX_VALUE_BYTES = 16 * 1024
MAX_SECRET_COUNT = 32
# Variables that bash, the dynamic loader, the locale or the sandbox's agent interpret.
RESERVED_NAME = re.compile(
    r"(BASH|COMP_|READLINE_|HIST|LD_|LC_|PYTHON|PROMPT_|CODRIVER_|EPOCH).*|PS[0-4]|"
    r"CDPATH|CHILD_MAX|COLUMNS|COMPREPLY|COPROC|DIRSTACK|EMACS|ENV|EUID|EXECIGNORE|FCEDIT|FIGNORE|"
    r"FUNCNAME|FUNCNEST|GLOBIGNORE|GROUPS|HOME|HOSTFILE|HOSTNAME|HOSTTYPE|IFS|IGNOREEOF|INPUTRC|"
    r"LANG|LANGUAGE|LINENO|LINES|MACHTYPE|MAIL|MAILCHECK|MAILPATH|MAPFILE|OLDPWD|OPTARG|OPTERR|"
    r"OPTIND|OSTYPE|PAGER|PATH|PIPESTATUS|POSIXLY_CORRECT|PPID|PWD|RANDOM|REPLY|SECONDS|SHELL|"
    r"SHELLOPTS|SHLVL|SRANDOM|TERM|TIMEFORMAT|TMOUT|TMPDIR|TZ|UID|auto_resume|histchars"
)


class SecretManager:
    def __init__(self, room: RoomCore, scheduler: TaskScheduler) -> None:
        self._room, self._scheduler = room, scheduler
        self._event_log, self._state = room.event_log, room.state
        self._values: dict[str, str] = {}
        # Every text given since the start, with its placeholder. A removed or replaced value may
        # still be in a file or in a running task's conversation, so it stays here.
        self._placeholders: dict[str, str] = {}
        self._lock = asyncio.Lock()

    async def set_secret(self, by: Member, name: str, value: str) -> None:
        async with self._lock:
            self.validate_name(name)
            self._validate_text(value, MIN_SECRET_LENGTH, format_placeholder(name))
            self._add_placeholder(value, format_placeholder(name))
            self._remove_from_record(by, always_log=False)
            await self._update_values(self._values | {name: value})
            self._event_log.record_event(SecretChanged(by, name))

    async def remove_secret(self, by: Member, name: str) -> None:
        async with self._lock:
            if name not in self._state.secret_names:
                names = ", ".join(sorted(self._state.secret_names)) or "none"
                raise RefusedError(f"No secret has that name (secrets: {names}).")
            values = {key: value for key, value in self._values.items() if key != name}
            await self._update_values(values)
            self._event_log.record_event(SecretChanged(by, name, removed=True))

    async def redact_text(self, by: Member, text: str) -> None:
        self._validate_text(text, MIN_REDACTED_LENGTH, REDACTED_PLACEHOLDER)
        self._add_placeholder(text, self._placeholders.get(text, REDACTED_PLACEHOLDER))
        self._remove_from_record(by, always_log=True)

    def validate_checks(self, checks: Sequence[str]) -> None:
        """A check would run with a placeholder in it, and so test something else."""
        if redact_value(checks, self._event_log.redactor) != checks:
            raise RefusedError(
                'A check contains a secret or a redacted text. Write "$NAME" instead.'
            )

    def get_model_notes(self) -> list[str]:
        return [
            f'The secret {name} is in the environment: write "${name}" in commands. '
            f"Text shows its value as {format_placeholder(name)}."
            for name in sorted(self._values)
        ]

    def announce_missing_secrets(self) -> None:
        if names := sorted(self._state.secret_names - self._values.keys()):
            self._event_log.record_event(
                Noted(
                    "Secret values are not stored, so these are unset and are not redacted until "
                    f"the owner gives them again with /secret NAME: {', '.join(names)}."
                )
            )

    async def redact_foreign_entries(self) -> None:
        """Runs until cancelled, and removes the secrets that other processes log."""
        while True:
            await self._event_log.wait_until(lambda: self._event_log.has_unredacted_entries)
            self._remove_from_record(OWNER, always_log=False)

    async def _update_values(self, values: dict[str, str]) -> None:
        await self._room.sandbox.set_secrets(values)
        self._values = values

    def validate_name(self, name: str) -> None:
        # The message omits `name`, which may be a value that was typed by mistake.
        if not re.fullmatch(r"[A-Za-z]\w{0,63}", name, re.ASCII):
            raise RefusedError(
                "A secret's name is a letter and up to 63 letters, digits or underscores. "
                "Give only the name: a masked field asks for the value."
            )
        if RESERVED_NAME.fullmatch(name):
            raise RefusedError(f"The shell depends on ${name}. Choose another name.")
        if len(self._state.secret_names | {name}) > MAX_SECRET_COUNT:
            raise RefusedError(f"A room has at most {MAX_SECRET_COUNT} secrets. Remove one first.")
        placeholder = format_placeholder(name)
        if self._event_log.redactor.redact_text(placeholder) != placeholder:
            raise RefusedError(
                "That name contains a secret or a redacted text. Choose another name."
            )

    def _validate_text(self, text: str, min_length: int, placeholder: str) -> None:
        if len(text.strip()) < min_length:
            raise RefusedError(
                f"The value has fewer than {min_length} characters, so it would match unrelated "
                "text. Nothing was changed."
            )
        if re.search("[\0\ud800-\udfff]", text):
            raise RefusedError("The value contains a NUL character or invalid Unicode.")
        if len(text.encode()) > MAX_VALUE_BYTES:
            raise RefusedError(f"The value is longer than {MAX_VALUE_BYTES} bytes.")
        redactor, state = Redactor(other_texts={text: format_placeholder("")}), self._state
        required_texts = {
            "a placeholder": [placeholder, REDACTED_PLACEHOLDER, *self._placeholders.values()],
            "a member's id": list(state.members),
            "a target of the scope": state.scope + (state.opened.allow if state.opened else []),
        }
        for description, texts in required_texts.items():
            if redact_value(texts, redactor) != texts:
                raise RefusedError(f"The value is part of {description}, which the room must keep.")

    def _add_placeholder(self, text: str, placeholder: str) -> None:
        self._placeholders[text] = placeholder
        redactor = Redactor(other_texts=self._placeholders)
        self._event_log.redactor = redactor

    def _remove_from_record(self, by: Member, *, always_log: bool) -> None:
        """Synchronous, so that nothing is logged or shown between the steps."""
        room, redactor = self._room, self._event_log.redactor
        # A command with a placeholder in it is a different command, so its task must stop.
        affected_tasks = [
            task
            for task in self._state.tasks.values()
            if redact_value(task.checks, redactor) != task.checks
            or room.approvals.is_call_redacted(task)
        ]
        self._scheduler.stop_tasks(by, affected_tasks)
        room.task_states.redact_states(self._state.task_records)
        try:
            was_recorded = room.screens.redact_output(redactor)
        except OSError as error:
            raise StoreError(
                f"cannot rewrite the recording: {error}. Correct that and repeat the command."
            ) from None
        self._event_log.redact_entries(by, redactor, always_log=always_log or was_recorded)
        self._event_log.store.purge_deleted_data()
