"""Chat commands: parses a member's message into a `Room` operation, and builds the response."""

import difflib
import inspect
import re
from collections.abc import Awaitable, Callable
from functools import partial
from typing import cast, get_args

from msgspec import Struct
from msgspec.structs import replace

from codriver.bridge.config import split_targets
from codriver.bridge.room.events import Member
from codriver.bridge.room.limits import validate_message
from codriver.bridge.room.masked_input import MaskedPrompt
from codriver.bridge.room.permissions import OWNER, BusyError, RefusedError, Role, has_permission
from codriver.bridge.room.room import Room
from codriver.bridge.views.audit_report import Format
from codriver.bridge.views.text import describe_scope, format_notes, format_status, format_terminal
from codriver.errors import CodriverError
from codriver.sandbox.output import printable
from codriver.sandbox.protocol import MAIN_TERMINAL

MASKED_FIELD_HINT = "Type it in the masked field of the page or the terminal client, never in chat."


class Attachment(Struct, frozen=True):
    name: str
    data: bytes


class CommandResponse(Struct, frozen=True):
    """A response for the requester only."""

    text: str
    refused: bool = False
    # The refusal is temporary, so a retry may succeed.
    busy: bool = False
    file: Attachment | None = None
    # It contains a link or a report, so it must never reach a shared channel.
    secret: bool = False
    # The invitation that `text` contains.
    link: str | None = None
    # The client collects a value in a masked field, and passes it to `submit_masked_value`.
    prompt: MaskedPrompt | None = None


class ChatCommand(Struct, frozen=True):
    name: str
    usage: str
    who: Role
    help: str


Handler = Callable[[Room, Member, str], Awaitable[CommandResponse | None]]
COMMANDS: list[ChatCommand] = []
_handlers: dict[str, tuple[ChatCommand, Handler]] = {}


def parse_command(line: str) -> tuple[str, str] | None:
    """Return the name and arguments, or None for chat. An unknown !word may be another bot's."""
    match = re.fullmatch(r"(/\s*|!)([A-Za-z]+)(?=[\s!]|$)(.*)", line.strip(), re.DOTALL)
    if not match or (match[1] == "!" and match[2].lower() not in _handlers):
        return None
    return match[2].lower(), match[3].strip()


def get_command_name(line: str) -> str | None:
    parsed = parse_command(line)
    return parsed[0] if parsed else None


async def handle_message(
    room: Room, member: Member, line: str, *, rate_limited: bool = True
) -> CommandResponse | None:
    """Run the command in `line`, or post `line` to the chat."""
    if not (line := line.removeprefix("\ufeff").strip()):
        return None
    if parsed := parse_command(line):
        return await handle_command(room, member, *parsed, rate_limited=rate_limited)
    post = partial(_post_chat_line, room, member, line)
    return await run_operation(room, member, post, rate_limited=rate_limited)


async def handle_command(
    room: Room, member: Member, name: str, arguments: str, *, rate_limited: bool = True
) -> CommandResponse | None:
    is_urgent = name in ("stop", "revoke") and room.is_granted(member)
    dispatch = partial(_dispatch_command, room, member, name, arguments)
    return await run_operation(room, member, dispatch, rate_limited=rate_limited and not is_urgent)


async def submit_masked_value(
    room: Room, member: Member, prompt_id: str, value: str
) -> CommandResponse:
    """Answer a `CommandResponse.prompt`. `value` is not logged."""
    submit = partial(room.masked_prompts.submit_value, member, prompt_id, value)
    return await run_operation(room, member, submit, rate_limited=False) or CommandResponse("")


async def run_operation(
    room: Room, member: Member, operation: Callable[[], object], *, rate_limited: bool = True
) -> CommandResponse | None:
    """Call `operation` for `member`. Return its response or its error, with secrets redacted."""
    try:
        if rate_limited:
            room.members.enforce_rate_limit(member)
        if inspect.isawaitable(response := operation()):
            response = await response
    except CodriverError as error:
        text = printable(room.event_log.redactor.redact_text(str(error)))
        return CommandResponse(text, refused=True, busy=isinstance(error, BusyError))
    if not isinstance(response, CommandResponse):
        return None
    return replace(response, text=room.event_log.redactor.redact_text(response.text))


def _post_chat_line(room: Room, member: Member, line: str) -> None:
    if line.lower().startswith("check:") and room.is_granted(member) and room.state.tasks:
        raise RefusedError("A check goes in its task's own message: /ai !TASK -- check: COMMAND")
    room.post_message(member, line)


async def _dispatch_command(
    room: Room, member: Member, name: str, arguments: str
) -> CommandResponse | None:
    # The length limit applies to the message, including the command name.
    validate_message(f"/{name} {arguments}")
    member = room.add_member(member)
    if name not in _handlers:
        matches = difflib.get_close_matches(name, _handlers, 1)
        hint = f" Did you mean /{matches[0]}?" if matches else ""
        raise RefusedError(f"There is no /{name[:40]}.{hint} /help lists the commands.")
    command, handler = _handlers[name]
    # The operation checks too, but only after the arguments have been parsed and looked up.
    room.require_permission(member, command.who, f"use /{name}")
    has_required_argument = re.match(r"\S+ (\[#N] )?[^[]", command.usage)
    if has_required_argument and not arguments:
        raise _build_usage_error(name)
    return await handler(room, member, arguments)


def add_command(usage: str, role: Role, help_text: str) -> Callable[[Handler], Handler]:
    def register_handler(handler: Handler) -> Handler:
        command = ChatCommand(usage.split()[0][1:], usage, role, help_text)
        COMMANDS.append(command)
        _handlers[command.name] = command, handler
        return handler

    return register_handler


def _build_usage_error(name: str) -> RefusedError:
    return RefusedError(f"Usage: {_handlers[name][0].usage}")


def _split_first_word(text: str) -> tuple[str, str]:
    word, remainder = [*text.split(None, 1), "", ""][:2]
    return word.lower(), remainder


def _split_leading_number(text: str) -> tuple[int | None, str]:
    word, remainder = _split_first_word(text)
    match = re.fullmatch("#?([0-9]{1,9})", word)
    return (int(match[1]), remainder) if match else (None, text)


def _split_task_reference(text: str) -> tuple[str, int | None]:
    """Split off a leading `#N`. A bare number is part of the text."""
    match = re.fullmatch(r"#([0-9]{1,9})\s+(.+)", text, re.DOTALL)
    return (match[2], int(match[1])) if match else (text, None)


@add_command("/grant ai [ask] [TASK] | NAME", "owner", "let the AI drive, or a member give tasks")
async def _handle_grant(room: Room, by: Member, arguments: str) -> None:
    grantee, task = _split_first_word(arguments)
    if grantee != "ai":
        await room.set_granted(by, room.find_member(arguments), True)
        return
    mode, remainder = _split_first_word(task)
    room.set_ai_mode(by, "ask" if mode == "ask" else "auto")
    if task := remainder if mode == "ask" else task:
        room.submit_task(by, task.removeprefix("!").lstrip(" "))
    else:
        room.warm_model()


@add_command("/revoke ai | NAME", "owner", "end a grant, and the tasks that rest on it")
async def _handle_revoke(room: Room, by: Member, arguments: str) -> None:
    if arguments.lower() == "ai":
        room.set_ai_mode(by, "off")
    else:
        await room.set_granted(by, room.find_member(arguments), False)


@add_command("/ai !TASK | QUESTION", "anyone", "give a task (needs a grant), or ask a question")
async def _handle_ai(room: Room, by: Member, arguments: str) -> None:
    if arguments.startswith("!"):
        room.submit_task(by, arguments[1:].lstrip(" "))
    else:
        room.ask_question(by, arguments)


@add_command("/steer [#N] TEXT", "granted", "an order for the running task, before it acts again")
async def _handle_steer(room: Room, by: Member, arguments: str) -> None:
    room.steer_task(by, *_split_task_reference(arguments))


@add_command("/answer [#N] TEXT", "granted", "answer the AI's question")
async def _handle_answer(room: Room, by: Member, arguments: str) -> None:
    room.answer_question(by, *_split_task_reference(arguments))


@add_command("/continue [N] [TEXT]", "granted", "resume the last task, or task N, with its context")
async def _handle_continue(room: Room, by: Member, arguments: str) -> None:
    room.continue_task(by, *_split_leading_number(arguments))


@add_command("/note TEXT | remove N", "granted", "a fact or instruction that every task is given")
async def _handle_note(room: Room, by: Member, arguments: str) -> None:
    action, remainder = _split_first_word(arguments)
    number, text = _split_leading_number(remainder)
    if action != "remove" or text:
        room.add_note(by, arguments)
    elif number is None:
        raise _build_usage_error("note")
    else:
        room.remove_note(by, number)


@add_command("/notes", "anyone", "list the notes")
async def _handle_notes(room: Room, by: Member, arguments: str) -> CommandResponse:
    return CommandResponse(format_notes(room.get_status()))


@add_command(
    "/stop [N | answer]", "anyone", "stop the AI's answer; if granted, the task or task N too"
)
async def _handle_stop(room: Room, by: Member, arguments: str) -> None:
    if arguments.lower() == "answer":
        room.stop_answers(by)
        return
    task_id, _ = _split_leading_number(arguments)
    # "/stop now" must work, but "/stop task 8" may name a task other than the running one.
    if task_id is None and re.search(r"\d", arguments):
        raise _build_usage_error("stop")
    room.stop_task(by, task_id)


@add_command("/approve [N]", "owner", "let the waiting call run")
async def _handle_approve(room: Room, by: Member, arguments: str) -> None:
    request_id, remainder = _split_leading_number(arguments)
    if remainder:
        raise _build_usage_error("approve")
    room.approve_call(by, request_id)


@add_command("/reject [N] [WHY]", "owner", "refuse the waiting call; the model is told why")
async def _handle_reject(room: Room, by: Member, arguments: str) -> None:
    request_id, reason = _split_leading_number(arguments)
    # In "22 files live there", a number that no request has had is part of the reason.
    if request_id is not None and reason and not 0 < request_id <= room.state.last_request_id:
        request_id, reason = None, arguments
    room.reject_call(by, request_id, reason)


@add_command("/drive [NAME]", "granted", "take the keyboard of a terminal, opened if new")
async def _handle_drive(room: Room, by: Member, arguments: str) -> None:
    await room.acquire_control(by, arguments or MAIN_TERMINAL)


@add_command("/release [NAME]", "granted", "hand the keyboard back")
async def _handle_release(room: Room, by: Member, arguments: str) -> None:
    await room.release_control(by, arguments or None)


@add_command("/terminals", "anyone", "the terminals, what each runs and who drives it")
async def _handle_terminals(room: Room, by: Member, arguments: str) -> CommandResponse:
    return CommandResponse("\n".join(map(format_terminal, room.get_status().terminals)))


@add_command("/close NAME", "granted", "close a terminal, and kill what runs in it")
async def _handle_close(room: Room, by: Member, arguments: str) -> None:
    if not arguments:
        raise _build_usage_error("close")
    await room.close_terminal(by, arguments)


@add_command(
    "/undo [N] [force]", "owner", "restore the files from before the last change, or task N"
)
async def _handle_undo(room: Room, by: Member, arguments: str) -> None:
    match = re.fullmatch(r"(?:(?:task\s+)?#?([0-9]{1,9}))?\s*(force)?", arguments.lower())
    if not match:
        raise _build_usage_error("undo")
    await room.undo_change(by, int(match[1]) if match[1] else None, force=bool(match[2]))


@add_command("/diff [N]", "granted", "what the last task, or task N, changed")
async def _handle_diff(room: Room, by: Member, arguments: str) -> CommandResponse:
    task_id, remainder = _split_leading_number(arguments.removeprefix("#"))
    if remainder:
        raise _build_usage_error("diff")
    return CommandResponse(await room.workbench.describe_diff(by, task_id), secret=True)


@add_command("/findings", "anyone", "list the findings")
async def _handle_findings(room: Room, by: Member, arguments: str) -> CommandResponse:
    return CommandResponse(printable(room.workbench.describe_findings()))


@add_command("/finding accept | dismiss N", "granted", "decide what the client's report holds")
async def _handle_finding(room: Room, by: Member, arguments: str) -> None:
    if not (match := re.fullmatch(r"(accept|dismiss)\s+#?([0-9]{1,9})", arguments.lower())):
        raise _build_usage_error("finding")
    is_accepted = match[1] == "accept"
    room.workbench.decide_finding(by, int(match[2]), "accepted" if is_accepted else "dismissed")


@add_command("/scope [add | remove TARGET...]", "anyone", "what the sandbox may reach")
async def _handle_scope(room: Room, by: Member, arguments: str) -> CommandResponse | None:
    if not arguments:
        status = room.get_status()
        return CommandResponse(" ".join([describe_scope(status.scope), *status.notes]))
    room.require_permission(by, "owner", "change the scope")
    action, targets = _split_first_word(arguments)
    if action not in ("add", "remove") or not targets:
        raise _build_usage_error("scope")
    change_scope = room.add_scope_targets if action == "add" else room.remove_scope_targets
    await change_scope(by, split_targets(targets))
    return None


@add_command(
    "/sbx save NAME | load NAME | drop NAME | list | reset", "owner", "snapshots of the sandbox"
)
async def _handle_sbx(room: Room, by: Member, arguments: str) -> CommandResponse | None:
    match _split_first_word(arguments):
        case "save", name if name:
            await room.save_snapshot(by, name)
        case "load", name if name:
            await room.load_snapshot(by, name)
        case "drop", name if name:
            room.drop_snapshot(by, name)
        case "reset", "":
            await room.reset_sandbox(by)
        case "list", "":
            return CommandResponse(room.describe_snapshots(by))
        case _:
            raise _build_usage_error("sbx")
    return None


@add_command("/secret NAME | remove NAME", "owner", "give commands a value that nobody sees")
async def _handle_secret(room: Room, by: Member, arguments: str) -> CommandResponse | None:
    action, name = _split_first_word(arguments)
    if action == "remove":
        await room.remove_secret(by, name)
        return None
    return CommandResponse(MASKED_FIELD_HINT, prompt=room.prompt_for_secret(by, arguments))


@add_command("/redact", "owner", "remove a text from the log and the recording")
async def _handle_redact(room: Room, by: Member, arguments: str) -> CommandResponse:
    if arguments:
        raise RefusedError("Type /redact alone. A masked field then asks for the text.")
    return CommandResponse(MASKED_FIELD_HINT, prompt=room.prompt_for_redaction(by))


@add_command("/report [md | html | json]", "granted", "the record, sent to you alone")
async def _handle_report(room: Room, by: Member, arguments: str) -> CommandResponse:
    if (suffix := arguments.lower() or "md") not in get_args(Format):
        raise _build_usage_error("report")
    report = await room.build_report(by, cast(Format, suffix))
    file = Attachment(f"codriver-{room.name}.{suffix}", report.encode())
    return CommandResponse(f"The record of {room.name}.", file=file, secret=True)


@add_command("/invite NAME", "owner", "make, or replace, one person's link to the web room")
async def _handle_invite(room: Room, by: Member, name: str) -> CommandResponse:
    is_reissue = room.members.find_invited_member(name)
    link = room.invite_member(by, name)
    notice = f"{name} keeps their rights, and their old link is revoked. " if is_reissue else ""
    return CommandResponse(
        f"{notice}Send this link to {name} alone: {link}", secret=True, link=link
    )


@add_command("/uninvite NAME", "owner", "revoke that person's link and rights")
async def _handle_uninvite(room: Room, by: Member, name: str) -> CommandResponse | None:
    await room.uninvite_member(by, member := room.find_member(name))
    if member.id == OWNER.id:
        return CommandResponse("Every owner's link is revoked. Restart codriver for a new one.")
    return None


@add_command("/status", "anyone", "the grant, model, scope and queue")
async def _handle_status(room: Room, by: Member, arguments: str) -> CommandResponse:
    return CommandResponse(format_status(room.get_status()))


@add_command("/help", "anyone", "this list")
async def _handle_help(room: Room, by: Member, arguments: str) -> CommandResponse:
    lines = [f"{c.usage}: {c.help}" for c in COMMANDS if has_permission(room.state, by, c.who)]
    lines.append("End a task with a line `check: COMMAND` (or ` -- check: COMMAND`) to verify it.")
    return CommandResponse("\n".join([*lines, "Every /command also works as !command."]))
