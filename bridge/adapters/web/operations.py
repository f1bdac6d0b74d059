"""`POST api/operations/NAME`: calls a `Room` operation with typed JSON arguments."""

import inspect
from collections.abc import Callable, Iterable
from typing import Annotated, Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from codriver.bridge.adapters.web import api, frames
from codriver.bridge.config import split_targets
from codriver.bridge.room import commands, limits
from codriver.bridge.room.events import Member
from codriver.bridge.room.permissions import RefusedError
from codriver.bridge.room.room import Room

# A client names a member by id, so that it cannot choose the member's other fields.
WIRE_TYPES: dict[object, object] = {
    Member: str,
    Iterable[str]: list[str],
    int: Annotated[int, msgspec.Meta(ge=0, lt=10**9)],
    int | None: Annotated[int, msgspec.Meta(ge=0, lt=10**9)] | None,
}
# These end the AI's activity, so the rate limit must never delay a granted member's request.
URGENT_OPERATIONS = ("stop_task", "set_ai_mode", "set_granted")


class Operation:
    """Wraps `function(room, by, **arguments)`. Its signature is the schema of the request body."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        parameters = list(inspect.signature(function, eval_str=True).parameters.values())[2:]
        self._member_names = [p.name for p in parameters if p.annotation is Member]
        self._required_text_names = [
            p.name for p in parameters if p.annotation is str and p.default is p.empty
        ]
        fields: list[Any] = [
            (
                p.name,
                WIRE_TYPES.get(p.annotation, p.annotation),
                msgspec.NODEFAULT if p.default is p.empty else p.default,
            )
            for p in parameters
        ]
        self._schema = msgspec.defstruct("Body", fields, kw_only=True, forbid_unknown_fields=True)

    def decode_arguments(self, body: bytes) -> dict[str, Any]:
        return msgspec.structs.asdict(msgspec.json.decode(body, type=self._schema))

    async def call_function(self, room: Room, by: Member, arguments: dict[str, Any]) -> object:
        # The arguments share the length limit of the equivalent chat command.
        values = [v if isinstance(v, list) else [v] for v in arguments.values()]
        limits.validate_message("".join(s for v in values for s in v if isinstance(s, str)))
        for name in self._required_text_names:
            if not arguments[name].strip():
                raise RefusedError(f"The {name} must not be empty.")
        members = {name: room.find_member(arguments[name]) for name in self._member_names}
        value = self._function(room, by, **arguments | members)
        return await value if inspect.isawaitable(value) else value


async def add_scope_targets(room: Room, by: Member, targets: list[str]) -> None:
    """Each item may be a list of targets as a person types it."""
    await room.add_scope_targets(by, split_targets(" ".join(targets)))


_FUNCTIONS: list[Callable[..., Any]] = [
    Room.ask_question,
    Room.submit_task,
    Room.stop_task,
    Room.stop_answers,
    Room.steer_task,
    Room.continue_task,
    Room.answer_question,
    Room.add_note,
    Room.remove_note,
    Room.approve_call,
    Room.reject_call,
    Room.set_ai_mode,
    Room.set_granted,
    Room.invite_member,
    Room.uninvite_member,
    Room.acquire_control,
    Room.release_control,
    Room.close_terminal,
    Room.undo_change,
    Room.save_snapshot,
    Room.load_snapshot,
    Room.drop_snapshot,
    add_scope_targets,
    Room.remove_scope_targets,
    Room.prompt_for_secret,
    Room.prompt_for_redaction,
    Room.remove_secret,
    Room.build_report,
]
OPERATIONS = {function.__name__: Operation(function) for function in _FUNCTIONS}


async def post_operation(request: Request) -> Response:
    body = await api.read_body(request, frames.MAX_FRAME_BYTES, limits.MESSAGE_TOO_LONG)
    room, member = api.authenticate_request(request)
    name = request.path_params["name"]
    if name not in OPERATIONS:
        raise HTTPException(404, f"Unknown operation. Use one of: {', '.join(OPERATIONS)}.")
    arguments, value = OPERATIONS[name].decode_arguments(body), None

    async def call_operation() -> None:
        nonlocal value
        value = await OPERATIONS[name].call_function(room, member, arguments)

    is_urgent = name in URGENT_OPERATIONS and room.is_granted(member)
    refusal = await commands.run_operation(room, member, call_operation, rate_limited=not is_urgent)
    if refusal:
        raise HTTPException(429 if refusal.busy else 403, refusal.text)
    return api.build_json_response({"value": value})
