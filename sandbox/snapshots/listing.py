"""Builds the `find` command that lists a sandbox's files, and parses its output. No I/O."""

import re
import shlex
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

# Where people and tasks work. All other directories hold system files.
WORK_DIRECTORIES = ("workspace", "tmp", "root", "home")
# State of the kernel and of running programs, including codriver's.
RUNTIME_DIRECTORIES = ("proc", "sys", "dev", "run")
MAX_PATH_BYTES = 4000

# Increment this when _RECORD changes: listings of images are cached.
FORMAT = 2
_RECORD = r"/%P\0%y %m %U %G\0%T@ %s\0%l\0%C@ %n %i\0"
_FIELD_COUNT = _RECORD.count(r"\0")
# The typical size of a record without its path.
_RECORD_OVERHEAD_BYTES = 80

# Runs in the container's root directory, and prints the fields of a ContainerCreation.
CREATION_TIME_SCRIPT = """
created=$(stat -c %W .) || exit
if [[ $(stat -fc %T .) == overlayfs && $created -gt 0 ]]; then echo $((created - 1)) overlayfs
else stat -c %.9Z run/.containerenv || echo 0
fi
"""


class ContainerCreation(NamedTuple):
    # Files whose ctime is older than this came from the image.
    timestamp: float = 0
    # On overlayfs a change to any file first copies up each directory above it. So a directory
    # that is older than the container holds only the image's files, and `find` can prune it.
    is_overlay: bool = False


class FileMetadata(NamedTuple):
    """One record from `find`. Stored by position. Fields stay unparsed: most are only compared."""

    access: bytes  # file type, mode, user, group
    mtime_and_size: bytes
    link_target: bytes
    change_stamp: bytes  # ctime, link count, inode: no program can change a file and keep these

    @property
    def file_type(self) -> bytes:
        return self.access[:1]

    @property
    def is_directory(self) -> bool:
        return self.file_type == b"d"

    @property
    def has_content(self) -> bool:
        return self.file_type == b"f" and self.size > 0

    @property
    def is_hard_link(self) -> bool:
        return b" 1 " not in self.change_stamp and self.file_type == b"f"

    @property
    def mtime(self) -> bytes:
        return self.mtime_and_size.partition(b" ")[0]

    @property
    def size(self) -> int:
        return int(self.mtime_and_size.partition(b" ")[2])

    @property
    def ctime(self) -> float:
        return float(self.change_stamp.partition(b" ")[0])

    def matches(self, other: "FileMetadata") -> bool:
        """Whether all fields except `change_stamp` are equal."""
        return self[:-1] == other[:-1]


class Listing(NamedTuple):
    entries: dict[bytes, FileMetadata]
    # `ContainerCreation.timestamp` of the listed container.
    created_at: float
    pruned_directories: set[bytes]


def build_find_argv(root: str, creation: ContainerCreation, skip: Iterable[str] = ()) -> list[str]:
    """`root` ends in a slash, and the directories in `skip` are relative to it."""
    # Any deeper path is longer than MAX_PATH_BYTES.
    argv = ["find", root, "-ignore_readdir_race", "-maxdepth", str(MAX_PATH_BYTES // 2 + 1)]
    for name in (*RUNTIME_DIRECTORIES, *skip):
        argv += ["-path", root + name, "-prune", "-o"]
    argv += ["-printf", _RECORD]
    if creation.is_overlay:
        argv += ["-type", "d", "!", "-newerct", f"@{creation.timestamp}"]
        for name in ("", *WORK_DIRECTORIES, "workspace/*"):
            argv += ["!", "-path", root + name]
        argv.append("-prune")
    return argv


def build_find_script(creation: ContainerCreation, excluded: Iterable[bytes]) -> str:
    """For bash in the container's root directory. It lists `excluded` but not their contents."""
    script = shlex.join(build_find_argv("./", creation))
    for directory in excluded:
        pattern = re.sub(rb"[][*?\\]", rb"\\\g<0>", b"." + directory)
        quoted = "".join(f"\\x{byte:02x}" for byte in pattern)
        script += f" , -path $'{quoted}' -prune"
    return f"{script} || (($? == 1))"


def parse_listing(output: bytes, creation: ContainerCreation) -> Listing:
    """Raises ValueError if `output` is not a sequence of records."""
    fields = output.split(b"\0")[:-1]
    paths, *columns = (fields[index::_FIELD_COUNT] for index in range(_FIELD_COUNT))
    entries = dict(zip(paths, map(FileMetadata._make, zip(*columns, strict=True)), strict=True))
    if not entries:
        raise ValueError("find listed nothing")
    pruned, created_at = set(), creation.timestamp
    if creation.is_overlay:
        system = ((path, it) for path, it in entries.items() if not path.startswith(b"/workspace/"))
        pruned = {path for path, it in system if it.is_directory and it.ctime <= created_at}
        pruned -= {f"/{name}".encode() for name in ("", *WORK_DIRECTORIES)}
    return Listing(entries, created_at, pruned)


def select_largest_directory(partial_output: bytes) -> bytes | None:
    """The deepest directory with over half of a truncated listing, else the largest one in /.

    None if most entries are directly in /, which cannot be excluded.
    """
    direct_sizes: Counter[bytes] = Counter()
    for path in partial_output.split(b"\0")[:-1:_FIELD_COUNT]:
        direct_sizes[get_parent(path)] += len(path) + _RECORD_OVERHEAD_BYTES
    sizes: Counter[bytes] = Counter()
    for directory, size in direct_sizes.items():
        for ancestor in (directory, *iter_ancestors(directory)):
            sizes[ancestor] += size
    total_size = sizes.pop(b"/", 0)
    if 2 * direct_sizes[b"/"] > total_size:
        return None
    if majority := [path for path, size in sizes.items() if 2 * size > total_size]:
        return max(majority, key=len)
    return min(sizes, key=lambda path: (-sizes[path], len(path)), default=None)


def get_parent(path: bytes) -> bytes:
    return path.rpartition(b"/")[0] or b"/"


def iter_ancestors(path: bytes) -> Iterator[bytes]:
    """From the parent up to, and including, the root."""
    while path != b"/":
        path = get_parent(path)
        yield path


def is_below(path: bytes, directories: Container[bytes]) -> bool:
    return bool(directories) and any(ancestor in directories for ancestor in iter_ancestors(path))


def format_paths(paths: Iterable[bytes]) -> list[str]:
    """Sorts /workspace first, as one package install changes thousands of other paths."""
    ordered = sorted(paths, key=lambda path: (not path.startswith(b"/workspace/"), path))
    return [path.decode(errors="backslashreplace") for path in ordered]
