"""Parses and classifies the simple commands in a line of bash. Nothing is expanded or run."""

import posixpath
import re
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import TYPE_CHECKING

from msgspec import Struct

if TYPE_CHECKING:
    from tree_sitter import Node, Parser

WRAPPER_COMMANDS = {
    "sudo",
    "env",
    "time",
    "timeout",
    "nohup",
    "setsid",
    "nice",
    "stdbuf",
    "exec",
    "xargs",
}
SHELLS = {"bash", "sh", "dash", "zsh"}
INTERPRETERS = SHELLS | {"python", "perl", "ruby", "node", "php", "source", "."}
# A successful `git status` does not resolve a failed `git commit`.
PROGRAMS_WITH_SUBCOMMANDS = {
    "git",
    "apt",
    "pip",
    "npm",
    "cargo",
    "go",
    "gem",
    "systemctl",
    "openssl",
}
ALIASES = {"apt-get": "apt", "egrep": "grep", "fgrep": "grep", "[": "test", "[[": "test"}
# For these, exit code 1 is the answer "no".
PREDICATE_COMMANDS = {
    *("grep", "zgrep", "rg", "pgrep", "pidof", "diff", "cmp", "test", "ping", "which", "type"),
    *("command", "hash", "read", "expr", "lsof", "fuser", "printenv", "git diff", "git grep"),
}
LITERAL_OUTPUT_COMMANDS = {"echo", "printf", "true", ":"}
# These change nothing, so their success resolves no other program's failure.
READ_ONLY_COMMANDS = {
    *PREDICATE_COMMANDS,
    *LITERAL_OUTPUT_COMMANDS,
    *("ls", "cat", "head", "tail", "stat", "file", "wc", "pwd", "cd", "find", "du", "tree", "less"),
    *("xxd", "od", "strings", "sleep", "whoami", "id", "date", "git status", "git log"),
    "read_file",
}
# These succeed on a path without doing what failed on it.
METADATA_COMMANDS = {"touch", "chmod", "chown", "rm", "mkdir"}


class SimpleCommand(Struct, frozen=True):
    text: str
    # Without its directory, version and wrappers, and with its subcommand: "python", "git commit".
    program: str
    arguments: tuple[str, ...]
    # The file that it executes, directly or through an interpreter.
    script: str | None
    # Where its output is redirected.
    writes: tuple[str, ...]

    @property
    def operands(self) -> tuple[str, ...]:
        operands = tuple(word for word in self.arguments if not word.startswith("-"))
        return operands[1:] if " " in self.program else operands

    @property
    def is_read_only(self) -> bool:
        has_action = {"-exec", "-delete"} & set(self.arguments)
        has_writes = set(self.writes) - {"/dev/null"}
        return self.program in READ_ONLY_COMMANDS and not has_writes and not has_action

    @property
    def edits_in_place(self) -> bool:
        has_option = any(re.match(r"-[Enpr0]*i|--in-place", word) for word in self.arguments)
        return has_option and self.program in ("sed", "perl")

    @property
    def prints_literal(self) -> bool:
        """Whether the output is text from the command line, as for `echo` or a here-document."""
        is_here_document = self.program == "cat" and not self.operands
        return is_here_document or self.program in LITERAL_OUTPUT_COMMANDS


@lru_cache(maxsize=256)
def parse_commands(line: str) -> tuple[SimpleCommand, ...]:
    kinds = ("command", "test_command")
    return tuple(_build_command(node) for node in _walk_nodes(line) if node.type in kinds)


def starts_background_job(line: str) -> bool:
    """Whether the last command of `line` is put in the background."""
    tokens = [node.type for node in _walk_nodes(line) if node.type in ("&", "command")]
    return tokens[-1:] == ["&"]


@lru_cache(maxsize=256)
def tokenize_command(line: str) -> tuple[str, ...]:
    """Returns tokens that are equal for lines that differ only in whitespace that bash ignores."""
    if "<<" in line:
        return (line.strip(),)
    leaf_types = ("string", "concatenation")
    nodes = _walk_nodes(line, leaf_types)
    return tuple(
        _get_node_text(n) if n.type in leaf_types or not n.children else n.type for n in nodes
    )


def _walk_nodes(line: str, leaf_types: tuple[str, ...] = ()) -> Iterator["Node"]:
    stack = [_get_parser().parse(line.encode(errors="replace")).root_node]
    while stack:
        yield (node := stack.pop())
        if node.type not in leaf_types:
            stack += reversed(node.children)


@cache
def _get_parser() -> "Parser":
    import tree_sitter_bash
    from tree_sitter import Language, Parser

    return Parser(Language(tree_sitter_bash.language()))


def _build_command(node: "Node") -> SimpleCommand:
    if node.type == "test_command":
        return SimpleCommand(_get_node_text(node), "test", (), None, ())
    parts = node.children_by_field_name("name") + node.children_by_field_name("argument")
    words = [_get_unquoted_text(part) for part in parts] or [""]
    while len(words) > 1 and words[0] in WRAPPER_COMMANDS:
        del words[0]
        while len(words) > 1 and re.match(r"-|\d|\w+=|\{\}", words[0]):
            del words[0]
    if words[0].startswith("python") and words[1:2] == ["-m"] and words[2:]:
        del words[:2]
    name, *arguments = words
    program = re.sub(r"^(python|pip)[\d.]+$", r"\1", posixpath.basename(name))
    program = ALIASES.get(program, program)
    # What follows -C or -c is an option's value or inline code, not a subcommand or a file.
    with_previous = zip(["", *arguments], arguments, strict=False)
    first_operand = next(
        (w for flag, w in with_previous if w[:1] != "-" and flag not in ("-C", "-c", "-e")), None
    )
    script = first_operand if program in INTERPRETERS else name if "/" in name else None
    if program in PROGRAMS_WITH_SUBCOMMANDS and first_operand:
        program += f" {first_operand}"
    return SimpleCommand(
        _get_node_text(node), program, tuple(arguments), script, tuple(_find_redirect_targets(node))
    )


def _find_redirect_targets(node: "Node") -> Iterator[str]:
    # The grammar attaches a redirection to the list or pipeline that the command ends.
    while node.parent and node.parent.type in ("list", "pipeline") and not node.next_sibling:
        node = node.parent
    if node.parent and node.parent.type == "redirected_statement":
        for redirect in node.parent.children_by_field_name("redirect"):
            for part in (redirect, *redirect.children_by_field_name("redirect")):
                target = part.child_by_field_name("destination")
                if target and re.match(r"[1&]?>(?!&)", _get_node_text(part)):
                    yield _get_unquoted_text(target)


def _get_unquoted_text(node: "Node") -> str:
    return re.sub(r"""^(['"])(.*)\1$""", r"\2", _get_node_text(node), flags=re.DOTALL)


def _get_node_text(node: "Node") -> str:
    return (node.text or b"").decode(errors="replace")
