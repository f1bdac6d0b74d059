"""The argument parser, and the options that every command takes."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

from codriver import defaults
from codriver.errors import UsageError

if TYPE_CHECKING:
    from codriver.bridge.config import Settings

Subparsers: TypeAlias = "argparse._SubParsersAction[CommandLineParser]"

TURN_BUDGETS = f"{defaults.MAX_TURNS} for a small model, else {defaults.CAPABLE_MAX_TURNS}"
# The flag, its metavar, its help text, and the default that the help shows.
COMMON_OPTIONS = (
    ("--model", "NAME", "the model", "the one that setup installed"),
    ("--model-url", "URL", "Ollama, or an OpenAI-compatible server if it ends in /v1", None),
    ("--model-timeout", "SECONDS", "that server's read timeout", defaults.MODEL_TIMEOUT),
    ("--context", "TOKENS", "the model's context window", None),
    ("--model-api", "NAME", "that server's API", "by its URL"),
    ("--profile", "PROFILE", "auto, small or capable", "auto"),
    ("--review", "MODE", "review of results by a model: auto, on or off", "auto"),
    ("--review-model", "NAME", "the reviewer", "the task's model"),
    ("--review-model-url", "URL", "the reviewer's server", "the task's server"),
    ("--instructions", "FILE", "standing instructions for every task", None),
    ("--image", "IMAGE", "the sandbox image", "the one that setup built"),
    ("--podman-url", "URL", "a remote podman service", None),
    ("--memory", "SIZE", "the sandbox's memory limit", defaults.MEMORY),
    ("--cpus", "CORES", "the sandbox's CPU limit", "every core, at a low priority"),
    ("--disk-reserve", "SIZE", "disk space that the sandbox may not use", defaults.DISK_RESERVE),
    ("--home", "DIR", "where all state is stored", None),
    ("--room", "NAME", "which room or record in that home", defaults.ROOM),
    ("--max-turns", "N", f"turns per task, 1 to {defaults.MAX_TURNS_LIMIT}", TURN_BUDGETS),
    ("--max-tokens", "N", "tokens per task", "no limit"),
    ("--parallel-tasks", "N", "tasks of different members that run concurrently", 1),
    ("--timeout", "SECONDS", "for each command", defaults.COMMAND_TIMEOUT),
    ("--max-timeout", "SECONDS", "the most the model may request", defaults.MAX_COMMAND_TIMEOUT),
    ("--approval-timeout", "SECONDS", "for a pending approval", defaults.APPROVAL_TIMEOUT),
    ("--allow", "TARGET", "an address, CIDR or host name, with optional :PORT; repeatable", None),
    ("--scope-file", "FILE", "allowed targets, one per line", None),
    ("--network", "MODE", "bridge, slirp4netns, pasta or a podman network", defaults.NETWORK),
    ("--config", "FILE", "settings", "codriver.toml here, or in the user's config directory"),
    ("--host", "ADDRESS", "where the web room listens", defaults.HOST),
    ("--port", "PORT", "its port", defaults.PORT),
    ("--tls-cert", "FILE", "a certificate, to serve HTTPS", None),
    ("--tls-key", "FILE", "its key", None),
    ("--public-url", "URL", "the address that members open, behind a proxy or a host name", None),
)


class CommandLineParser(argparse.ArgumentParser):
    # Adds the arguments that need a slow import. It runs only if this parser is used.
    add_deferred_arguments: Callable[[argparse.ArgumentParser], None] | None = None

    def load_arguments(self) -> None:
        add_arguments, self.add_deferred_arguments = self.add_deferred_arguments, None
        if add_arguments:
            add_arguments(self)

    def parse_known_args(self, *args: Any, **kwargs: Any) -> Any:
        self.load_arguments()
        return super().parse_known_args(*args, **kwargs)

    def error(self, message: str) -> NoReturn:
        """Prints one line, without the long usage text."""
        self.exit(UsageError.exit_status, f"codriver: {message}; see `{self.prog} --help`\n")


def add_common_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("settings (also CODRIVER_* variables and codriver.toml)")
    # A subcommand's list of targets, or its default, would replace the targets given before it.
    repeatable: dict[str, Any] = {"action": "append", "dest": f"allow {parser.prog}"}
    for flag, metavar, text, default in COMMON_OPTIONS:
        text += f" (default: {default})" if default else ""
        extra = repeatable if flag == "--allow" else {}
        group.add_argument(flag, metavar=metavar, help=text, default=argparse.SUPPRESS, **extra)


def add_command(
    commands: Subparsers, name: str, handler: Callable[..., Any] | str, description: str
) -> CommandLineParser:
    """`handler(settings, args)` returns an exit status, and may be async or `module:function`."""
    parser = commands.add_parser(name, help=description, description=description)
    parser.set_defaults(handler=handler)
    add_common_options(parser)
    return parser


def load_settings(args: argparse.Namespace) -> Settings:
    from codriver.bridge import config

    keys = (flag[2:].replace("-", "_") for flag, *_ in COMMON_OPTIONS)
    flags: dict[str, Any] = {key: getattr(args, key, None) for key in keys}
    target_lists = (targets for key, targets in vars(args).items() if key.startswith("allow "))
    flags["allow"] = sum(target_lists, []) or None
    return config.load(**flags)
