"""The HTTP endpoints for findings, hosts, the client's report, files, diffs and search."""

import posixpath
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from codriver.bridge.adapters.web.api import (
    FileQuery,
    OutputQuery,
    authenticate_request,
    build_attachment,
    build_json_response,
    read_body,
)
from codriver.bridge.room import limits
from codriver.bridge.room.workbench import Decision, FindingDraft
from codriver.bridge.views.audit_report import Format

T = TypeVar("T")
MAX_JSON_BYTES = 256 << 10
# An uploaded directory's contents are preceded by the list of its files.
MAX_UPLOAD_BYTES = limits.MAX_FILE_BYTES + (8 << 20)


class SearchQuery(Struct):
    q: str = ""
    before: Annotated[int, Meta(ge=1)] | None = None
    steps: bool = False


class TaskQuery(Struct):
    task: int


class DiffQuery(FileQuery):
    task: int
    after: str | None = None


class ReportQuery(Struct):
    format: Format = "html"


class FindingEdit(FindingDraft, frozen=True, kw_only=True):
    revision: int


class FindingDecision(Struct):
    status: Decision
    revision: int | None = None


async def list_findings(request: Request) -> Response:
    room, _ = authenticate_request(request)
    return build_json_response(room.workbench.list_findings())


async def add_finding(request: Request) -> Response:
    draft = await _read_json(request, FindingDraft)
    room, member = authenticate_request(request)
    return build_json_response({"number": room.workbench.add_finding(member, draft)})


async def edit_finding(request: Request) -> Response:
    edit, number = await _read_json(request, FindingEdit), request.path_params["number"]
    room, member = authenticate_request(request)
    room.workbench.edit_finding(member, number, edit.revision, edit)
    return build_json_response({"number": number})


async def decide_finding(request: Request) -> Response:
    decision, number = await _read_json(request, FindingDecision), request.path_params["number"]
    room, member = authenticate_request(request)
    room.workbench.decide_finding(member, number, decision.status, decision.revision)
    return build_json_response({"number": number})


async def get_evidence(request: Request) -> Response:
    room, _ = authenticate_request(request)
    return build_json_response(room.workbench.read_evidence(_parse_query(request, OutputQuery).seq))


async def list_hosts(request: Request) -> Response:
    room, member = authenticate_request(request)
    return build_json_response(await room.workbench.list_hosts(member))


async def download_client_report(request: Request) -> Response:
    room, member = authenticate_request(request)
    suffix = _parse_query(request, ReportQuery).format
    report = await room.workbench.build_client_report(member, suffix)
    return build_attachment(f"findings-{room.name}.{suffix}", report.encode())


async def search_history(request: Request) -> Response:
    room, _ = authenticate_request(request)
    query = _parse_query(request, SearchQuery)
    page = await room.workbench.search_history(query.q, query.before, query.steps)
    return build_json_response(page)


async def list_directory(request: Request) -> Response:
    room, member = authenticate_request(request)
    path = _parse_query(request, FileQuery).path
    return build_json_response(await room.workbench.list_directory(member, path))


async def preview_file(request: Request) -> Response:
    room, member = authenticate_request(request)
    path = _parse_query(request, FileQuery).path
    return build_json_response(await room.workbench.preview_file(member, path))


async def download_directory(request: Request) -> Response:
    room, member = authenticate_request(request)
    path = _parse_query(request, FileQuery).path
    name = posixpath.basename(posixpath.normpath(posixpath.join("/workspace", path)))
    return build_attachment(f"{name}.zip", await room.workbench.download_directory(member, path))


async def upload_directory(request: Request) -> Response:
    room, member = authenticate_request(request)
    path = _parse_query(request, FileQuery).path
    # The operation checks this too, but only after the body is in memory.
    room.require_permission(member, "granted", "move files")
    body = await read_body(request, MAX_UPLOAD_BYTES, limits.FILE_TOO_LARGE)
    return build_json_response({"path": await room.workbench.upload_directory(member, path, body)})


async def list_changes(request: Request) -> Response:
    room, _ = authenticate_request(request)
    return build_json_response(room.workbench.list_changes(_parse_query(request, TaskQuery).task))


async def get_diff(request: Request) -> Response:
    room, member = authenticate_request(request)
    query = _parse_query(request, DiffQuery)
    diff = await room.workbench.read_diff(member, query.task, query.path, query.after)
    return build_json_response(diff)


async def list_timeline(request: Request) -> Response:
    room, member = authenticate_request(request)
    return build_json_response(room.workbench.list_timeline(member))


def _parse_query(request: Request, query_type: type[T]) -> T:
    return msgspec.convert(dict(request.query_params), query_type, strict=False)


async def _read_json(request: Request, body_type: type[T]) -> T:
    error_text = f"The request body exceeds {MAX_JSON_BYTES} bytes."
    return msgspec.json.decode(await read_body(request, MAX_JSON_BYTES, error_text), type=body_type)


ROUTES = [
    Route("/api/findings", list_findings),
    Route("/api/findings", add_finding, methods=["POST"]),
    Route("/api/findings/{number:int}", edit_finding, methods=["POST"]),
    Route("/api/findings/{number:int}/decision", decide_finding, methods=["POST"]),
    Route("/api/evidence", get_evidence),
    Route("/api/hosts", list_hosts),
    Route("/api/client-report", download_client_report),
    Route("/api/search", search_history),
    Route("/api/files", list_directory),
    Route("/api/preview", preview_file),
    Route("/api/directory", download_directory),
    Route("/api/directory", upload_directory, methods=["PUT"]),
    Route("/api/changes", list_changes),
    Route("/api/diff", get_diff),
    Route("/api/timeline", list_timeline),
]
