"""Parses the command line, runs one command, and maps errors to exit statuses."""

import io
import os
import signal
import sys
from collections.abc import Coroutine
from importlib import import_module
from typing import Any

from codriver.bridge.cli import options
from codriver.errors import CodriverError, ServiceError

# Each module has `register(commands)`, and sets `handler(settings, args)` on its parsers.
COMMAND_MODULES = ("arguments", "networks", "setup", "bench")


def build_parser() -> tuple[options.CommandLineParser, options.Subparsers]:
    parser = options.CommandLineParser(
        prog="codriver",
        description="Hand a model a task and watch it work in a sandboxed terminal. "
        "With no command, opens the room and prints the owner's link.",
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    parser.add_argument(
        "--completion", choices=("bash", "zsh", "tcsh"), help="print a completion script"
    )
    options.add_common_options(parser)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command")
    for name in COMMAND_MODULES:
        import_module(f"{__package__}.{name}").register(commands)
    return parser, commands


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    parser, commands = build_parser()
    args = parser.parse_args(argv)
    if args.version:
        from importlib.metadata import version

        print(f"codriver {version('codriver')}")
        return 0
    if args.completion:
        import shtab

        for command_parser in commands.choices.values():
            command_parser.load_arguments()
        print(shtab.complete(parser, args.completion))
        return 0
    if args.command is None:
        args = parser.parse_args(["serve", *argv])
    import logging

    logger = logging.getLogger("codriver")
    logger.handlers = [logging.StreamHandler()]
    logger.setLevel(logging.INFO)
    try:
        settings = options.load_settings(args) if getattr(args, "needs_settings", True) else None
        handler = args.handler
        if isinstance(handler, str):
            module_name, function_name = handler.split(":")
            handler = getattr(import_module(f"{__package__}.{module_name}"), function_name)
        status = handler(settings, args)
        return status if isinstance(status, int) else _run_until_signalled(status)
    except CodriverError as error:
        print(f"codriver: {error}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except OSError as error:
        # If standard output failed, flushing it at exit would report the error again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return 128 + signal.SIGPIPE
        print(f"codriver: {error}", file=sys.stderr)
        return ServiceError.exit_status


def _run_until_signalled(command: Coroutine[Any, Any, int]) -> int:
    """A signal cancels the command once, so that its clean-up can finish."""
    import asyncio

    async def await_command() -> int:
        task = asyncio.create_task(command)
        received_signals: list[int] = []

        def handle_signal(signal_number: int) -> None:
            if not received_signals:
                task.cancel()
            received_signals.append(signal_number)

        for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(signal_number) != signal.SIG_IGN or signal_number != signal.SIGHUP:
                task.get_loop().add_signal_handler(signal_number, handle_signal, signal_number)
        try:
            return await task
        except asyncio.CancelledError:
            return 128 + received_signals[0]

    return asyncio.run(await_command())
