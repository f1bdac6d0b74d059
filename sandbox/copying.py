"""Copies files and directories between the host and a sandbox, without overwriting any."""

import os
import posixpath
import shutil
import tarfile
import tempfile
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

from codriver.errors import ServiceError, UsageError
from codriver.sandbox.output import printable
from codriver.sandbox.protocol import WORKSPACE
from codriver.sandbox.snapshots.archive import TarReader
from codriver.sandbox.snapshots.listing import format_paths
from codriver.sandbox.streams import CHUNK_BYTES, ProcessStreamer, stream_host_process

# The source is archived as ".", so the sandbox cannot choose its name on the host.
SEND_SCRIPT = """
[[ -d $1 ]] && exec tar c --format=gnu --hard-dereference --warning=none -C "$1" .
[[ -f $1 ]] && LC_ALL=C exec tar chP --format=gnu --transform='s,.*,.,' -- "$1"
head -c 1024 /dev/zero
"""
# $1 is the target, $2 the name in the archive, and $3 the name that it gets inside a directory.
RECEIVE_SCRIPT = """
set -e
target=$1
[[ -d $target || $target == */ ]] && target=${target%/}/$3
mkdir -p -- "${target%/*}/"
temporary=$(mktemp -dp "${target%/*}/")
trap 'rm -rf -- "$temporary"' EXIT
tar x --no-same-owner -C "$temporary"
mv -T --backup=numbered -- "$temporary/$2" "$target"
printf %s "$target"
"""


class CopyResult(NamedTuple):
    path: Path
    # Links, pipes and devices, which could lead a program on the host to other files.
    skipped_paths: list[str]

    def __str__(self) -> str:
        names = ", ".join(self.skipped_paths[:5]) + "…" * (len(self.skipped_paths) > 5)
        skipped = f"; left out {len(self.skipped_paths)} links or special files: {names}"
        return printable(f"copied to {self.path}{skipped if self.skipped_paths else ''}")


async def copy_in(sandbox: ProcessStreamer, source: Path, target: str) -> str:
    """Returns the new path. An existing file at that path is renamed to NAME.~1~."""
    if not source.exists():
        raise UsageError(f"there is no {source} to copy")
    real, name = source.resolve(), Path(os.path.abspath(source)).name
    if not name:
        raise UsageError("the host's root directory cannot be copied; name a directory in it")
    tar_argv = ["tar", "cf", "-", "-C", str(real.parent), f"./{real.name}"]
    argv = ["bash", "-c", RECEIVE_SCRIPT, "cp", posixpath.join(WORKSPACE, target), real.name, name]
    chunks = sandbox.stream_process(argv, stdin=stream_host_process(tar_argv, None))
    return format_paths([b"".join([chunk async for chunk in chunks])])[0]


async def copy_out(sandbox: ProcessStreamer, source: str, target: Path) -> CopyResult:
    """Creates only private regular files and directories. An existing name gets a suffix."""
    source = posixpath.join(WORKSPACE, source)
    if target.is_dir():
        target /= posixpath.basename(posixpath.normpath(source)) or "sandbox"
    if not target.parent.is_dir():
        raise UsageError(f"there is no directory {target.parent} to copy into")
    try:
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".codriver-") as directory:
            temporary = Path(directory, "copy")
            archive = sandbox.stream_process(["bash", "-c", SEND_SCRIPT, "cp", source])
            skipped = await _extract_archive(TarReader(archive), temporary)
            if not temporary.exists():
                raise UsageError(f"the sandbox has no file or directory {printable(source)}")
            names = (Path(f"{target}.{index}") if index else target for index in count())
            unused_path = next(path for path in names if not os.path.lexists(path))
            return CopyResult(temporary.rename(unused_path), format_paths(skipped))
    except UsageError:
        raise
    except (OSError, ValueError, OverflowError) as error:
        cause = printable(getattr(error, "strerror", None) or str(error))
        raise ServiceError(f"cannot copy to {target}: {cause}; nothing was written") from None


async def _extract_archive(reader: TarReader, root: Path) -> list[bytes]:
    """No link is created under `root`, so a name without `..` cannot leave it."""
    skipped = []
    async for name, header in reader.iter_members():
        first, *parts = os.fsdecode(name).rstrip("/").split("/")
        if first != "." or {"", ".", ".."} & set(parts):
            raise ValueError(f"tar member {format_paths([name])[0]} is outside the directory")
        path = root.joinpath(*parts)
        if header.isreg():
            await _extract_file(reader, header, path)
        elif header.isdir():
            path.mkdir(0o700)
        else:
            skipped.append(name[2:])
    return skipped


async def _extract_file(reader: TarReader, header: tarfile.TarInfo, path: Path) -> None:
    if header.size > shutil.disk_usage(path.parent).free:
        raise ValueError(f"{path.name} has {header.size >> 20} MB, more than the disk has free")
    mode = 0o600 | header.mode & 0o100
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        async for chunk in reader.iter_content(header, CHUNK_BYTES):
            file.write(chunk)
    with suppress(OverflowError):
        os.utime(path, (header.mtime, header.mtime))
