"""The arguments of the core commands. Handlers are given by name, and imported only when run."""

from pathlib import Path

from codriver.bridge.cli.options import Subparsers, add_command

REPORT_FORMATS = ("md", "html", "json", "cast")


def register(commands: Subparsers) -> None:
    add_command(commands, "serve", "handlers:handle_serve", "open the room and print its link")
    add_command(commands, "chat", "handlers:handle_chat", "the room, in this terminal or a pipe")
    join = add_command(commands, "join", "handlers:handle_join", "enter a running room")
    link_help = "your link (default: CODRIVER_LINK, which keeps it out of the process list)"
    join.add_argument("link", metavar="LINK", nargs="?", help=link_help)
    add_command(commands, "mcp", "handlers:handle_mcp", "serve the room's tools over MCP on stdio")
    _add_run_command(commands)
    _add_record_commands(commands)
    _add_sandbox_commands(commands)
    description = "trust the codriver.toml in this directory, as it is now"
    trust = commands.add_parser("trust", help=description, description=description)
    trust.set_defaults(handler="handlers:handle_trust", needs_settings=False)


def _add_run_command(commands: Subparsers) -> None:
    parser = add_command(commands, "run", "handlers:handle_run", "one task, with no room")
    add = parser.add_argument
    add("task", metavar="TASK", nargs="*", help="what to do; with none, or -, standard input")
    add("--sandbox", metavar="NAME", help="a persistent sandbox, created if absent")
    continue_help = "resume the last task of --sandbox; TASK is then an optional order"
    add("--continue", dest="is_continuation", action="store_true", help=continue_help)
    for flag, metavar, text in (
        ("--check", "COMMAND", "must exit 0"),
        ("--copy-in", "PATH", "a file or directory to copy to /workspace first"),
        ("--copy-out", "PATH", "a file or directory to copy to the current directory afterwards"),
    ):
        add(flag, metavar=metavar, action="append", default=[], help=f"{text}; repeatable")
    group = parser.add_mutually_exclusive_group()
    for name, text in (
        ("json", "print the result as one JSON object"),
        ("events", "print each event as a JSON line, and the result last"),
    ):
        group.add_argument(f"--{name}", dest="format", action="store_const", const=name, help=text)


def _add_record_commands(commands: Subparsers) -> None:
    log = add_command(commands, "log", "record:print_log", "print a record's events")
    log.add_argument("--task", type=int, metavar="N", help="only that task")
    log.add_argument("--json", action="store_true", help="complete events, one per line")
    log.add_argument("--list", action="store_true", help="list the records, for --room NAME")
    report = add_command(commands, "report", "record:write_report", "export a record or terminal")
    format_help = "cast is the terminal as an asciicast (default: by FILE's suffix, or else md)"
    report.add_argument("--format", type=str.lower, choices=REPORT_FORMATS, help=format_help)
    report.add_argument("-o", "--output", type=Path, metavar="FILE", help="a new, private file")
    report.add_argument("--force", action="store_true", help="replace FILE if it exists")
    findings_help = "the client's report: scope, accepted findings and hosts"
    report.add_argument("--findings", action="store_true", help=findings_help)
    verify_help = "only verify the log; HASH is the last hash of an earlier report"
    report.add_argument("--verify", nargs="?", const="", metavar="HASH", help=verify_help)


def _add_sandbox_commands(commands: Subparsers) -> None:
    list_handler = "sandboxes:list_sandboxes"
    parser = add_command(commands, "sandbox", list_handler, "manage persistent sandboxes")
    actions = parser.add_subparsers(title="actions", metavar="ACTION")
    add_command(actions, "list", list_handler, "persistent sandboxes (the default)")
    shell = add_command(actions, "shell", "sandboxes:open_shell", "a recorded shell in one")
    shell.add_argument("name", metavar="NAME")
    copy = add_command(actions, "cp", "sandboxes:copy_files", "copy a file or directory in or out")
    copy.add_argument("source", metavar="SOURCE", help="a path on the host, or NAME:PATH")
    copy.add_argument("target", metavar="TARGET", help="NAME:PATH, or a path on the host")
    for action, handler, text in (
        ("reset", "sandboxes:reset_sandbox", "recreate it from the settings, and keep /workspace"),
        ("rm", "sandboxes:remove_sandbox", "delete one, with its files and snapshots"),
    ):
        destructive = add_command(actions, action, handler, text)
        destructive.add_argument("name", metavar="NAME")
        destructive.add_argument("-y", "--yes", action="store_true", help="do not ask first")
