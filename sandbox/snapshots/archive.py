"""Reads and writes tar streams in chunks, so that no file is held in memory."""

import tarfile
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from decimal import Decimal

from codriver.sandbox.snapshots.manifest import Extents, ManifestEntry

BLOCK_BYTES = tarfile.BLOCKSIZE
# Preserves arbitrary bytes in a name.
_NAME_ENCODING = {"encoding": "utf-8", "errors": "surrogateescape"}
_MAX_NAME_BYTES = 1 << 16
_MAX_EXTENT_COUNT = 1 << 22
# A GNU sparse header holds (offset, length) pairs of two 12-byte numbers.
_NUMBER_BYTES = 12
_TAR_TYPES = {
    b"f": tarfile.REGTYPE,
    b"d": tarfile.DIRTYPE,
    b"l": tarfile.SYMTYPE,
    b"p": tarfile.FIFOTYPE,
}


class TarReader:
    """Reads GNU tar's own format. Raises ValueError if the stream is anything else."""

    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        self._chunks = chunks
        self._buffer = bytearray()
        # Of the current member, if it is sparse. Its size and content then cover only these.
        self.extents: Extents = ()

    async def iter_members(self) -> AsyncIterator[tuple[bytes, tarfile.TarInfo]]:
        """Each name and header. Exhaust `iter_content` for one before requesting the next."""
        long_name = None
        while any(block := await self._read_exactly(BLOCK_BYTES)):
            try:
                header = tarfile.TarInfo.frombuf(block, **_NAME_ENCODING)
            except tarfile.HeaderError as error:
                raise ValueError(f"tar sent a bad header: {error}") from None
            if header.type not in (tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK):
                is_sparse = header.type == tarfile.GNUTYPE_SPARSE
                self.extents = await self._read_extents(block) if is_sparse else ()
                yield long_name or header.name.encode(**_NAME_ENCODING), header
                long_name = None
            elif header.size > _MAX_NAME_BYTES:
                raise ValueError(
                    f"tar member name is {header.size} bytes; the maximum is {_MAX_NAME_BYTES}"
                )
            else:
                text = b"".join([chunk async for chunk in self.iter_content(header, BLOCK_BYTES)])
                if header.type == tarfile.GNUTYPE_LONGNAME:
                    long_name = text.rstrip(b"\0")
        # The sender's exit status comes after its last byte.
        async for _ in self._chunks:
            pass

    async def iter_content(self, header: tarfile.TarInfo, size: int) -> AsyncIterator[bytes]:
        for start in range(0, header.size, size):
            yield await self._read_exactly(min(size, header.size - start))
        await self._read_exactly(-header.size % BLOCK_BYTES)

    async def _read_extents(self, header_block: bytes) -> Extents:
        numbers, has_more = _parse_numbers(header_block[386:482]), header_block[482]
        while has_more:
            if len(numbers) > 2 * _MAX_EXTENT_COUNT:
                raise ValueError(f"tar sent a sparse file of over {_MAX_EXTENT_COUNT} extents")
            block = await self._read_exactly(BLOCK_BYTES)
            numbers += _parse_numbers(block[:504])
            has_more = block[504]
        (file_size,) = _parse_numbers(header_block[483:495])
        pairs = zip(numbers[::2], numbers[1::2], strict=True)
        return (*((offset, length) for offset, length in pairs if length), (file_size, 0))

    async def _read_exactly(self, size: int) -> bytes:
        while len(self._buffer) < size:
            if (chunk := await anext(self._chunks, None)) is None:
                raise ValueError("tar's output is truncated")
            self._buffer += chunk
        data = bytes(self._buffer[:size])
        del self._buffer[:size]
        return data


def build_tar_stream(
    entries: dict[bytes, ManifestEntry], read_chunks: Callable[[bytes], Iterable[bytes]]
) -> Iterator[bytes]:
    for path, entry in entries.items():
        file_type, mode, user, group = entry.metadata.access.split()
        header = tarfile.TarInfo((b"." + path).decode(**_NAME_ENCODING))
        header.mode, header.uid, header.gid = int(mode, 8), int(user), int(group)
        header.type = tarfile.LNKTYPE if entry.hard_link else _TAR_TYPES[file_type]
        link_name = b"." + entry.hard_link if entry.hard_link else entry.metadata.link_target
        header.linkname = link_name.decode(**_NAME_ENCODING)
        header.size = entry.metadata.size if header.isreg() else 0
        header.pax_headers = pax_headers = {"mtime": _format_mtime(entry.metadata.mtime)}
        sparse_map = b""
        if header.size and entry.extents:
            sparse_map = _encode_sparse_map(entry.extents)
            sparse = {"major": "1", "minor": "0", "name": header.name, "realsize": str(header.size)}
            pax_headers |= {f"GNU.sparse.{key}": value for key, value in sparse.items()}
            header.size = len(sparse_map) + sum(length for _, length in entry.extents)
        yield header.tobuf(tarfile.PAX_FORMAT, **_NAME_ENCODING) + sparse_map
        if header.size:
            yield from read_chunks(entry.content or b"")
            yield bytes(-header.size % BLOCK_BYTES)
    yield bytes(2 * BLOCK_BYTES)


def _encode_sparse_map(extents: Extents) -> bytes:
    """The start of a member's data in GNU's PAX sparse format 1.0."""
    lines = b"%d\n" % len(extents) + b"".join(b"%d\n%d\n" % extent for extent in extents)
    return lines + bytes(-len(lines) % BLOCK_BYTES)


def _parse_numbers(data: bytes) -> list[int]:
    """Octal or base-256 fields. Unused fields start with NUL."""
    fields = (data[start : start + _NUMBER_BYTES] for start in range(0, len(data), _NUMBER_BYTES))
    return [
        int.from_bytes(field[1:]) if field[0] == 0x80 else int(field.rstrip(b"\0 "), 8)
        for field in fields
        if field[0]
    ]


def _format_mtime(mtime: bytes) -> str:
    """Before 1970, `find` prints -1.25 s as -2.75: whole seconds, then what is added to them."""
    seconds, _, fraction = mtime.partition(b".")
    return format(int(seconds) + Decimal(f"0.{fraction.decode()}"), "f")
