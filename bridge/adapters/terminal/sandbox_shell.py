"""`codriver sandbox shell`: a bash of the user's own, recorded except for its input."""

import asyncio
import os
import signal
import sys
import termios
import tty
from asyncio.subprocess import PIPE
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, BinaryIO

from ptyprocess import PtyProcess

from codriver.bridge.adapters.terminal.raw_terminal import get_terminal_size
from codriver.bridge.room import events as e
from codriver.bridge.room.cli_recorder import USER, CliRecorder
from codriver.sandbox.backends.protocol import SandboxBackend
from codriver.sandbox.protocol import SandboxError
from codriver.sandbox.shell_reports import ShellReportParser

CHUNK_BYTES = 1 << 16


async def run_shell(backend: SandboxBackend, recorder: CliRecorder) -> int:
    """Returns the shell's exit status. If a command cannot be logged, the shell is ended."""
    interactive = sys.stdin.isatty()
    reports = ShellReportParser(recorder.record_command, interactive=interactive)
    argv = backend.build_exec_argv(reports.build_argv(), terminal=interactive)
    recorder.record_event(e.ShellOpened(USER))
    exit_code = None
    try:
        exit_code = await (_run_on_pty if interactive else _run_on_pipes)(argv, reports, recorder)
        return exit_code
    finally:
        if exit_code is None and reports.shell_pid:
            # Ending `podman exec` leaves its process running, which would then go unrecorded.
            with suppress(SandboxError):
                hang_up = f"kill -HUP -- -{reports.shell_pid} || kill -HUP {reports.shell_pid}"
                await anext(backend.stream_process(["bash", "-c", hang_up]), None)
        held_output = reports.finish(exit_code)
        recorder.record_event(e.ShellClosed(USER, exit_code))
        _write_and_flush(sys.stderr.buffer, held_output)


async def _run_on_pty(argv: list[str], reports: ShellReportParser, recorder: CliRecorder) -> int:
    loop, stdin = asyncio.get_running_loop(), sys.stdin.fileno()
    # Without echo, keys typed before podman takes the PTY over stay out of the recording.
    process = PtyProcess.spawn(argv, echo=False, dimensions=get_terminal_size())
    readable, keys = asyncio.Event(), bytearray()

    def resize_pty() -> None:
        process.setwinsize(*get_terminal_size())
        recorder.record_size(*get_terminal_size())

    def read_keys() -> None:
        if data := _read_chunk(stdin):
            keys.extend(data)
            loop.add_writer(process.fd, write_keys)
        else:
            loop.remove_reader(stdin)

    def write_keys() -> None:
        with suppress(OSError):
            del keys[: os.write(process.fd, keys)]
        if not keys:
            loop.remove_writer(process.fd)

    with ExitStack() as stack:
        stack.callback(process.close, force=True)
        stack.callback(_restore_terminal, termios.tcgetattr(stdin))
        tty.setraw(stdin, termios.TCSANOW)
        # A blocking write of a long paste would deadlock with the shell's echo of it.
        os.set_blocking(process.fd, False)
        resize_pty()
        loop.add_signal_handler(signal.SIGWINCH, resize_pty)
        loop.add_reader(process.fd, readable.set)
        stack.callback(loop.remove_signal_handler, signal.SIGWINCH)
        stack.callback(loop.remove_reader, process.fd)
        stack.callback(loop.remove_reader, stdin)
        stack.callback(loop.remove_writer, process.fd)
        while await readable.wait() and (data := _read_chunk(process.fd)) != b"":
            readable.clear()
            has_started = reports.shell_pid
            output = reports.feed(data or b"")
            if reports.shell_pid and not has_started:
                # Earlier keys would be echoed by the container's PTY before bash configures it.
                loop.add_reader(stdin, read_keys)
            recorder.record_output(output)
            _write_and_flush(sys.stdout.buffer, output)
        process.wait()
    return int(128 + process.signalstatus if process.signalstatus else process.exitstatus)


async def _run_on_pipes(argv: list[str], reports: ShellReportParser, recorder: CliRecorder) -> int:
    """No PTY, which would echo the script, merge stderr into stdout and alter binary output."""
    process = await asyncio.create_subprocess_exec(
        *argv, stdout=PIPE, stderr=PIPE, start_new_session=True
    )

    async def relay_output(
        source: asyncio.StreamReader | None, sink: BinaryIO, transform: Callable[[bytes], bytes]
    ) -> None:
        assert source
        while data := await source.read(CHUNK_BYTES):
            output = transform(data)
            recorder.record_output(output.replace(b"\n", b"\r\n"))
            _write_and_flush(sink, output)

    relays = [
        asyncio.create_task(relay_output(process.stdout, sys.stdout.buffer, bytes)),
        asyncio.create_task(relay_output(process.stderr, sys.stderr.buffer, reports.feed)),
    ]
    try:
        await asyncio.gather(*relays)
        status = await process.wait()
        return 128 - status if status < 0 else status
    finally:
        for task in relays:
            task.cancel()
        await asyncio.gather(*relays, return_exceptions=True)
        with suppress(ProcessLookupError):
            process.kill()
        await process.communicate()


def _read_chunk(descriptor: int) -> bytes | None:
    """Returns None if no data is ready. Linux reports the end of a PTY as EIO."""
    try:
        return os.read(descriptor, CHUNK_BYTES)
    except BlockingIOError:
        return None
    except OSError:
        return b""


def _write_and_flush(sink: BinaryIO, data: bytes) -> None:
    sink.write(data)
    sink.flush()


def _restore_terminal(attributes: list[Any]) -> None:
    # After a hangup there is no terminal left to restore.
    with suppress(termios.error):
        termios.tcsetattr(sys.stdin.fileno(), termios.TCSADRAIN, attributes)
