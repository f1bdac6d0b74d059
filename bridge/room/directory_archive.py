"""The archives in which a directory is uploaded and downloaded. Both inputs are untrusted."""

import io
import stat
import tarfile
import time
import zipfile
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from codriver.bridge.room.limits import MAX_FILE_BYTES
from codriver.bridge.room.permissions import RefusedError
from codriver.sandbox.redaction import Redactor

MAX_FILE_COUNT = 20_000
# Leaves space for each file's header and padding.
MAX_TAR_BYTES = MAX_FILE_BYTES + 2048 * MAX_FILE_COUNT
DIRECTORY_TOO_LARGE = (
    f"A directory may hold {MAX_FILE_BYTES >> 20} MB in {MAX_FILE_COUNT} files. "
    "Use `codriver sandbox cp`."
)
# 1981 to 2100, within what ZIP can store.
MIN_ZIP_TIME, MAX_ZIP_TIME = 347_155_200, 4_102_444_800


class UploadedFile(Struct):
    # Relative. A trailing slash marks a directory.
    path: Annotated[str, Meta(max_length=4000)]
    size: Annotated[int, Meta(ge=0)] = 0


def build_upload_tar(body: bytes) -> tuple[bytes, int]:
    """Return a tar archive and the total size of its files.

    `body` is one line of JSON that lists `UploadedFile`s, followed by their contents in order.
    """
    header, _, contents = body.partition(b"\n")
    files = msgspec.json.decode(header, type=list[UploadedFile])
    if len(files) > MAX_FILE_COUNT or len(contents) > MAX_FILE_BYTES:
        raise RefusedError(DIRECTORY_TOO_LARGE)
    if (size := sum(file.size for file in files)) != len(contents):
        raise RefusedError(f"The upload lists {size} bytes, but has {len(contents)}.")
    source, output, paths = io.BytesIO(contents), io.BytesIO(), set()
    with tarfile.open(fileobj=output, mode="w") as archive:
        for file in files:
            path, is_directory = file.path.removesuffix("/"), file.path.endswith("/")
            if not _is_relative_path(path) or path in paths or (is_directory and file.size):
                raise RefusedError(f"The upload's path {file.path!r} is invalid or repeated.")
            paths.add(path)
            member = tarfile.TarInfo(path)
            member.size = file.size
            if is_directory:
                member.type, member.mode = tarfile.DIRTYPE, 0o755
            archive.addfile(member, source)
    return output.getvalue(), size


def convert_tar_to_zip(tar: bytes, redactor: Redactor) -> bytes:
    """A symbolic link becomes a text file with its target, so extraction never follows one."""
    if len(tar) > MAX_TAR_BYTES:
        raise RefusedError(DIRECTORY_TOO_LARGE)
    output, total_bytes = io.BytesIO(), 0
    try:
        with (
            tarfile.open(fileobj=io.BytesIO(tar), mode="r:", errors="replace") as source,
            zipfile.ZipFile(output, "w") as archive,
        ):
            for index, member in enumerate(source):
                total_bytes += max(member.size, 0)
                if index > MAX_FILE_COUNT or total_bytes > MAX_FILE_BYTES:
                    raise RefusedError(DIRECTORY_TOO_LARGE)
                if member.isreg() or member.isdir() or member.issym():
                    file = source.extractfile(member) if member.isreg() else None
                    data = file.read() if file else member.linkname.encode()
                    info = _build_zip_info(member, redactor)
                    data = redact_file(info.filename, data, redactor)
                    archive.writestr(info, data, zipfile.ZIP_DEFLATED, 1)
    except (tarfile.TarError, ValueError) as error:
        raise RefusedError(f"The sandbox's tar wrote an invalid archive: {error}") from None
    return output.getvalue()


def redact_file(path: str, data: bytes, redactor: Redactor) -> bytes:
    redacted = redactor.redact_bytes(data)
    if redacted != data and b"\0" in data:
        raise RefusedError(
            f"{path} is a binary file that contains a secret, and redaction would corrupt it. "
            "The owner can copy it out with `codriver sandbox cp`."
        )
    return redacted


def _build_zip_info(member: tarfile.TarInfo, redactor: Redactor) -> zipfile.ZipInfo:
    # On Windows, a backslash separates directories.
    name = redactor.redact_text(member.name.removeprefix("./")).replace("\\", "%5C")
    if not _is_relative_path(name):
        raise ValueError(f"the path {name!r} leaves the directory")
    modified = time.gmtime(min(max(member.mtime, MIN_ZIP_TIME), MAX_ZIP_TIME))
    info = zipfile.ZipInfo(name + "/" * member.isdir(), modified[:6])
    file_type = stat.S_IFDIR if member.isdir() else stat.S_IFREG
    info.external_attr = (file_type | member.mode & 0o755) << 16
    return info


def _is_relative_path(path: str) -> bool:
    return "\0" not in path and not {"", ".", ".."} & set(path.split("/"))
