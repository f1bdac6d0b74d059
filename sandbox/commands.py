"""The host side of one command: in the shared shell, in an isolated bash, or without a shell."""

import asyncio
import codecs
import math
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Sequence
from typing import Any

from msgspec import Struct, convert

from codriver.errors import UsageError
from codriver.sandbox.output import OutputBuffer, OutputCleaner, printable
from codriver.sandbox.protocol import CommandResult, InnerStatus, SandboxError
from codriver.sandbox.redaction import Redactor
from codriver.sandbox.rpc import frames
from codriver.sandbox.rpc.connection import AgentConnection, PendingRequest, RemoteError
from codriver.sandbox.screen import OutputRenderer
from codriver.sandbox.streams import coalesce_chunks
from codriver.sandbox.terminal import Terminal

MAX_COMMAND_BYTES = 8 << 20


class _ExitReport(Struct):
    exit_code: int | None = None
    shell_lost: bool = False
    inner: tuple[InnerStatus, ...] = ()
    output_path: str | None = None
    stderr: str = ""


class _PromptEvent(Struct):
    number: int
    secret: bool
    confirmed: bool


class CommandExecution:
    """One run of a command. Cleans and redacts its output, and streams it to `on_output`."""

    def __init__(
        self, text: str, timeout: float | None, on_output: Callable[[str], None] | None = None
    ) -> None:
        self._script = text.encode(errors="replace")
        if len(self._script) > MAX_COMMAND_BYTES:
            raise UsageError(
                f"the command is over {MAX_COMMAND_BYTES >> 20} MB; put its data in a file"
            )
        if "\0" in text:
            raise UsageError(r"a command cannot hold a NUL character; use printf '\0' to make one")
        if timeout is not None and not 0 < timeout < math.inf:
            raise UsageError(f"timeout is {timeout}; give seconds above 0")
        self.text, self._timeout, self.on_output = text, timeout, on_output
        self._cleaner, self._buffer = OutputCleaner(), OutputBuffer()
        self._renderer = OutputRenderer()
        self._terminal: Terminal | None = None
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._wanted_input = False
        self._redaction = Redactor().create_stream()
        self.request: PendingRequest | None = None
        self.started = asyncio.Event()

    async def run_in_shell(
        self,
        connection: AgentConnection,
        terminal: Terminal,
        command_index: int,
        on_input: Callable[[bool], bool] | None,
    ) -> CommandResult:
        prompt_id: int | None = None
        is_attended, self._terminal = False, terminal

        def handle_output(raw: bytes) -> None:
            terminal.show_output(raw)
            self._renderer.feed(raw)
            self._add_raw_output(raw)

        def handle_prompt(event: Any) -> None:
            nonlocal prompt_id, is_attended
            prompt = convert(event, _PromptEvent) if event else None
            terminal.set_prompt(prompt.number if prompt else None)
            if not prompt or request.cancelled:
                return
            if prompt.number != prompt_id:
                # The prompt is a partial line.
                self._add_clean_output(self._cleaner.flush())
                prompt_id = prompt.number
                is_attended = bool(on_input and on_input(prompt.secret))
            if prompt.confirmed and not is_attended:
                self._wanted_input = True
                request.cancel()

        request = connection.send_request(
            "run",
            terminal.name,
            command_index,
            data=self._script,
            on_data=handle_output,
            on_event=handle_prompt,
        )
        with terminal.display_command(self.text, request):
            return await self._wait_for_result(request)

    async def run_isolated(self, connection: AgentConnection) -> CommandResult:
        request = connection.send_request("exec", data=self._script, on_data=self._add_raw_output)
        return await self._wait_for_result(request)

    def cancel(self) -> None:
        """Kills the command's processes, if it has started."""
        if self.request:
            self.request.cancel()

    def restart_timeout(self) -> None:
        if self.request and self._timeout:
            self.request.clear_timeout()
            self.request.set_timeout(self._timeout)

    def take_output(self) -> str:
        """Returns the output since the previous call, including an incomplete last line."""
        self._add_clean_output(self._cleaner.flush())
        buffer, self._buffer = self._buffer, OutputBuffer()
        if self._terminal and (text := self._renderer.take_text(*self._terminal.size)) is not None:
            return self._terminal.redactor.redact_text(text)
        return buffer.take_text()

    async def _wait_for_result(self, request: PendingRequest) -> CommandResult:
        self.request = request
        self.started.set()
        self.restart_timeout()
        try:
            report = await request.wait_for_result(_ExitReport)
        except RemoteError as error:
            raise SandboxError(
                f"cannot start bash in the sandbox: {error}; it needs bash and a free process slot"
            ) from None
        self._add_clean_output(self._cleaner.flush())
        self._emit_output(self._redaction.flush())
        is_interrupted = report.exit_code is None
        return CommandResult(
            exit_code=report.exit_code,
            output=self.take_output(),
            timed_out=is_interrupted and not self._wanted_input,
            wanted_input=is_interrupted and self._wanted_input,
            shell_lost=report.shell_lost,
            inner=report.inner,
            output_path=report.output_path,
        )

    def _add_raw_output(self, raw: bytes) -> None:
        self._add_clean_output(self._cleaner.feed(raw))

    def _add_clean_output(self, data: bytes) -> None:
        assert self.request
        self._redaction.redactor = self.request.connection.redactor
        self._emit_output(self._redaction.feed(data))

    def _emit_output(self, data: bytes) -> None:
        self._buffer.append(data)
        if self.on_output and (text := self._decode(data)):
            self.on_output(text)


async def stream_process(
    connection: AgentConnection, argv: Sequence[str], stdin: AsyncIterable[bytes] | None
) -> AsyncGenerator[bytes, None]:
    chunks: asyncio.Queue[bytes | None] = asyncio.Queue()

    def enqueue_chunk(chunk: bytes) -> None:
        if chunks.qsize() > frames.WINDOW_CHUNKS:
            raise SandboxError(
                f"the sandbox sent over {frames.WINDOW_CHUNKS} unacknowledged chunks"
            )
        chunks.put_nowait(chunk)

    request = connection.send_request("pipe", list(argv), on_data=enqueue_chunk)
    request.completion.add_done_callback(lambda _: chunks.put_nowait(None))
    writer = asyncio.create_task(request.send_input(stdin or coalesce_chunks(())))
    writer.add_done_callback(
        lambda task: None if task.cancelled() or not task.exception() else request.cancel()
    )
    try:
        while (chunk := await chunks.get()) is not None:
            request.send_message("more")
            yield chunk
        if writer.done():
            writer.result()
        report = await request.wait_for_result(_ExitReport)
    except RemoteError as error:
        raise SandboxError(f"cannot run {argv[0]} in the sandbox: {error}") from None
    finally:
        writer.cancel()
        await request.close()
    if report.exit_code != 0:
        stderr = printable(report.stderr.strip())
        raise SandboxError(f"{argv[0]} exited {report.exit_code} in the sandbox: {stderr}")
