"""The prompt at which a person types messages, and answers a waiting command."""

import sys
import termios
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from enum import Enum, auto
from typing import TYPE_CHECKING

from codriver.bridge.harness.events import InputWanted
from codriver.bridge.room.commands import COMMANDS, CommandResponse, get_command_name, parse_command
from codriver.bridge.room.masked_input import MaskedPrompt

if TYPE_CHECKING:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.buffer import Buffer

# These lines are commands even while a command waits for input.
ESCAPE_COMMANDS = ("/stop", "/drive", "!stop", "!drive")


class Discard(Enum):
    """Why keys are discarded: their destination is gone, and the user may not have noticed."""

    PROMPT_CLOSED = auto()
    CONTROL_LOST = auto()


# Where a line goes. None is the chat.
Destination = MaskedPrompt | InputWanted | Discard | None


def requests_masked_value(line: str) -> bool:
    """Whether the input after `line` is a value that must not become a message."""
    name, rest = parse_command(line) or ("", "")
    return name == "redact" or (name == "secret" and rest.lower().split()[:-1] != ["remove"])


class ChatPrompt:
    """Routes each line to the chat, a waiting command or a masked prompt.

    After a command's prompt, only the user switches the destination back to the chat.
    """

    def __init__(
        self,
        send_message: Callable[[str], Awaitable[CommandResponse]],
        send_keys: Callable[[bytes], None],
        submit_masked: Callable[[str, str], Awaitable[CommandResponse]],
    ) -> None:
        self._send_message, self._send_keys, self._submit_masked = (
            send_message,
            send_keys,
            submit_masked,
        )
        self._session: PromptSession[str] | None = None
        self._input_request: InputWanted | None = None
        self._masked_prompt: MaskedPrompt | None = None
        self._discard: Discard | None = None
        self._destination: Destination = None
        # The destination at the moment of Enter. It may change before `run` gets the line.
        self._accepted_destination: Destination = None
        self._draft = ""

    async def run(self) -> None:
        """Returns on Ctrl-D."""
        from prompt_toolkit.patch_stdout import StdoutProxy

        self._session = session = self._create_session()
        with suppress(EOFError), _disable_echo():
            while True:
                # patch_stdout would hold output back for 200 ms.
                out = StdoutProxy(sleep_between_writes=0.005, raw=True)
                with out, redirect_stdout(out), redirect_stderr(out):
                    line = await session.prompt_async(
                        handle_sigint=False, pre_run=self._update_destination
                    )
                await self._route_line(line, self._accepted_destination)

    def set_input_request(self, request: InputWanted | None) -> None:
        if request != self._input_request:
            self._input_request = request
            if request:
                self._discard = Discard.PROMPT_CLOSED
            self._update_destination()

    def end_drive(self, *, control_lost: bool) -> None:
        self._flush_typeahead()
        self._discard = Discard.CONTROL_LOST if control_lost else None

    async def _route_line(self, line: str, destination: Destination) -> None:
        match destination:
            case MaskedPrompt():
                self._masked_prompt = None
                if (await self._submit_masked(destination.id, line)).refused:
                    self._discard = Discard.PROMPT_CLOSED
                # The rest of a multi-line paste, in a terminal without bracketed paste.
                self._flush_typeahead()
            case InputWanted() if line.strip().lower() not in ESCAPE_COMMANDS:
                self._send_keys(line.encode() + b"\r")
            case Discard() if not _is_command(line):
                pass
            case _:
                if isinstance(destination, Discard) and not self._input_request:
                    self._discard = None
                response = await self._send_message(line)
                self._masked_prompt = response.prompt
                if response.refused and (
                    get_command_name(line) == "drive" or requests_masked_value(line)
                ):
                    self._discard = Discard.PROMPT_CLOSED

    def _flush_typeahead(self) -> None:
        from prompt_toolkit.input.typeahead import clear_typeahead

        assert self._session
        clear_typeahead(self._session.input)
        termios.tcflush(sys.stdin, termios.TCIFLUSH)

    def _update_destination(self) -> None:
        """Applies a change of destination. Typed text never moves to another destination."""
        destination = self._masked_prompt or (
            self._discard and (self._input_request or self._discard)
        )
        session = self._session
        if not session or not session.app.is_running or session.app.is_done:
            return
        if destination == self._destination:
            return
        buffer = session.default_buffer
        if self._destination is None:
            self._draft = buffer.text
        self._destination = destination
        buffer.reset()
        if destination is None:
            buffer.insert_text(self._draft)
        session.app.invalidate()

    def _return_to_chat(self, *_: object) -> None:
        self._masked_prompt = self._discard = None
        self._update_destination()

    def _is_masked(self) -> bool:
        match self._destination:
            case InputWanted(secret):
                return secret
            case Discard() if self._session:
                return not _is_command(self._session.default_buffer.text)
        return self._destination is not None

    def _format_label(self) -> str:
        match self._destination:
            case MaskedPrompt(label=label):
                return f"{label} (Ctrl-C cancels)> "
            case InputWanted(secret):
                return f"{'password' if secret else 'answer'} (or /stop)> "
            case Discard():
                return "keys are discarded (Ctrl-] or a /command returns to the chat)> "
        return "> "

    def _create_session(self) -> "PromptSession[str]":
        from prompt_toolkit import PromptSession
        from prompt_toolkit.completion import WordCompleter
        from prompt_toolkit.filters import Condition
        from prompt_toolkit.history import InMemoryHistory
        from prompt_toolkit.key_binding import KeyBindings

        masked = Condition(self._is_masked)

        class History(InMemoryHistory):
            def append_string(self, string: str) -> None:
                # A /secret or /redact line may hold the value by mistake.
                if not masked() and not requests_masked_value(string):
                    super().append_string(string)

        keys = KeyBindings()
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        keys.add("c-]", eager=True)(self._return_to_chat)
        keys.add("c-c", filter=Condition(lambda: bool(self._masked_prompt)))(self._return_to_chat)
        # Exiting would send the former driver's next keys to the local shell.
        control_lost = Condition(lambda: self._destination is Discard.CONTROL_LOST)
        for key in ("c-c", "c-d"):
            keys.add(key, filter=control_lost)(lambda event: event.current_buffer.reset())
        help_texts = {f"/{command.name}": command.help for command in COMMANDS}
        session: PromptSession[str] = PromptSession(
            self._format_label,
            is_password=masked,
            history=History(),
            completer=WordCompleter(
                list(help_texts), meta_dict=help_texts, sentence=True, ignore_case=True
            ),
            complete_while_typing=False,
            key_bindings=keys,
            erase_when_done=True,
            interrupt_exception=EOFError,
        )

        def accept_line(buffer: "Buffer") -> bool:
            self._accepted_destination = self._destination
            session.app.exit(result=buffer.text)
            return True

        session.default_buffer.accept_handler = accept_line
        return session


def _is_command(line: str) -> bool:
    return line.startswith("/") and any(
        get_command_name(line) == command.name for command in COMMANDS
    )


@contextmanager
def _disable_echo() -> Iterator[None]:
    """Between two prompts the terminal is not raw, and would echo a value that is typed ahead."""
    modes = termios.tcgetattr(sys.stdin)
    termios.tcsetattr(
        sys.stdin, termios.TCSANOW, [*modes[:3], modes[3] & ~termios.ECHO, *modes[4:]]
    )
    try:
        yield
    finally:
        # The terminal is gone after a hangup.
        with suppress(termios.error):
            termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, modes)
