"""The HTTP endpoints: chat messages, status, history and file transfer."""

import asyncio
import posixpath
from contextlib import suppress
from typing import Annotated
from urllib.parse import quote

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection, Request
from starlette.responses import Response

from codriver.bridge.adapters.web import frames
from codriver.bridge.harness.events import CallFinished
from codriver.bridge.harness.result import Step
from codriver.bridge.room import commands, limits
from codriver.bridge.room.events import Member
from codriver.bridge.room.room import Room
from codriver.sandbox.protocol import FileError

PAGE_SIZE = 200
INVALID_LINK_MESSAGE = "This link is not valid, or was revoked. Ask the room's owner for a new one."


class HistoryQuery(msgspec.Struct):
    before: Annotated[int, msgspec.Meta(ge=1)] | None = None
    limit: Annotated[int, msgspec.Meta(ge=1, le=1000)] = PAGE_SIZE


class FileQuery(msgspec.Struct):
    path: Annotated[str, msgspec.Meta(pattern=r"\A[^\x00]+\Z", max_length=4096)]


class OutputQuery(msgspec.Struct):
    seq: Annotated[int, msgspec.Meta(ge=1)]


class TaskQuery(msgspec.Struct):
    id: Annotated[int, msgspec.Meta(ge=1, lt=10**9)]


def authenticate_token(connection: HTTPConnection, token: str) -> tuple[Room, Member] | None:
    for room in connection.app.state.rooms:
        if member := room.authenticate_token(token):
            return room, member
    return None


def read_history_page(
    room: Room, before: int | None = None, limit: int = PAGE_SIZE
) -> frames.HistoryPage:
    entries = room.read_history(before, limit)
    # An unfinished task may have no entry on this page, and still emit more.
    task_ids = room.state.tasks.keys() | {entry.task for entry in entries if entry.task}
    tasks = {task_id: room.read_task_request(task_id) for task_id in task_ids}
    return frames.HistoryPage([frames.ViewedEntry.from_entry(entry) for entry in entries], tasks)


async def post_message(request: Request) -> Response:
    body = await read_body(request, frames.MAX_FRAME_BYTES, limits.MESSAGE_TOO_LONG)
    message = msgspec.json.decode(body, type=frames.ChatMessage)
    response = await commands.handle_message(*authenticate_request(request), message.text)
    return build_json_response(response or commands.CommandResponse(""))


async def submit_masked_value(request: Request) -> Response:
    error_text = f"The request body exceeds {frames.MAX_FRAME_BYTES} bytes."
    body = await read_body(request, frames.MAX_FRAME_BYTES, error_text)
    masked = msgspec.json.decode(body, type=frames.MaskedValue)
    room, member = authenticate_request(request)
    response = await commands.submit_masked_value(room, member, masked.id, masked.value)
    return build_json_response(response)


async def get_status(request: Request) -> Response:
    room, _ = authenticate_request(request)
    return build_json_response(room.get_status())


async def get_progress(request: Request) -> Response:
    """Respond as soon as the room is idle, or after one second."""
    room, _ = authenticate_request(request)
    with suppress(TimeoutError):
        await asyncio.wait_for(room.wait_until_idle(), 1)
        return build_json_response(frames.Progress(True, room.state.seq))
    return build_json_response(frames.Progress(False, room.state.seq))


async def get_history(request: Request) -> Response:
    room, _ = authenticate_request(request)
    query = msgspec.convert(dict(request.query_params), HistoryQuery, strict=False)
    return build_json_response(read_history_page(room, query.before, query.limit))


async def get_task_entries(request: Request) -> Response:
    room, _ = authenticate_request(request)
    task_id = msgspec.convert(dict(request.query_params), TaskQuery, strict=False).id
    if not (entries := room.event_log.store.read_task_entries(task_id)):
        raise HTTPException(404, f"There is no task {task_id}.")
    return build_json_response([frames.ViewedEntry.from_entry(entry) for entry in entries])


async def upload_file(request: Request) -> Response:
    room, member = authenticate_request(request)
    path = msgspec.convert(dict(request.query_params), FileQuery).path
    # `Room.upload_file` checks this too, but only after the file is in memory.
    room.require_permission(member, "granted", "move files")
    data = await read_body(request, limits.MAX_FILE_BYTES, limits.FILE_TOO_LARGE)
    return build_json_response({"path": await room.upload_file(member, path, data)})


async def download_file(request: Request) -> Response:
    room, member = authenticate_request(request)
    path = msgspec.convert(dict(request.query_params), FileQuery).path
    return build_attachment(posixpath.basename(path), await room.download_file(member, path))


async def download_output(request: Request) -> Response:
    """Send the full output of the step in the `call_finished` entry `seq`."""
    room, member = authenticate_request(request)
    seq = msgspec.convert(dict(request.query_params), OutputQuery, strict=False).seq
    match [entry.event for entry in room.read_history(seq + 1, 1) if entry.seq == seq]:
        case [CallFinished(Step(output_path=str(path)))]:
            try:
                data = await room.download_output(member, path)
            except FileError as error:
                detail = f"The sandbox no longer has this output: {error}"
                raise HTTPException(410, detail) from None
            return build_attachment(f"output-{seq}.txt", data)
    raise HTTPException(404, f"Entry {seq} is not a call_finished with an output_path.")


def build_attachment(filename: str, data: bytes) -> Response:
    headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(filename, safe='')}"}
    return Response(data, media_type="application/octet-stream", headers=headers)


def authenticate_request(request: Request) -> tuple[Room, Member]:
    token = request.headers.get("Authorization", "").partition(" ")[2]
    if identity := authenticate_token(request, token):
        return identity
    raise HTTPException(401, INVALID_LINK_MESSAGE, {"WWW-Authenticate": "Bearer"})


async def read_body(request: Request, max_bytes: int, error_text: str) -> bytes:
    """Authenticate before reading, and again after: the link may be revoked during the read."""
    authenticate_request(request)
    if int(request.headers.get("Content-Length", 0)) > max_bytes:
        raise HTTPException(413, error_text)
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > max_bytes:
            raise HTTPException(413, error_text)
    authenticate_request(request)
    return bytes(body)


def build_json_response(value: object) -> Response:
    body = msgspec.json.encode(value)
    return Response(body, media_type="application/json", headers={"Cache-Control": "no-store"})
