"""Replaces secret values with placeholders, in complete texts and in chunked byte streams.

Standard library only, and valid on Python 3.9, so that the in-container agent can load it.
"""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Iterator, Mapping
from urllib.parse import quote, quote_plus

# A shorter line or base64 fragment of a value would also match unrelated output.
MIN_FRAGMENT_LENGTH = 8


def format_placeholder(name: str) -> str:
    return f"[secret {name}]"


class Redactor:
    """Immutable. `values` maps names to secrets.

    `other_texts` maps further texts to their placeholders. A secret takes precedence.
    """

    def __init__(
        self, values: Mapping[str, str] | None = None, other_texts: Mapping[str, str] | None = None
    ) -> None:
        placeholders = dict(other_texts or {})
        placeholders.update({text: format_placeholder(n) for n, text in (values or {}).items()})
        self._replacements = {
            _encode_text(variant): _encode_text(placeholder)
            for text, placeholder in placeholders.items()
            for variant in _generate_variants(text)
        }
        longest_first = sorted(self._replacements, key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, longest_first)) or b"(?!)")

    def __bool__(self) -> bool:
        return bool(self._replacements)

    def redact_text(self, text: str) -> str:
        if not self:
            return text
        return self.redact_bytes(_encode_text(text)).decode("utf-8", "surrogatepass")

    def redact_bytes(self, data: bytes) -> bytes:
        if not self:
            return data
        return self._pattern.sub(lambda match: self._replacements[match[0]], data)

    def find_matches(self, data: bytes) -> Iterator[tuple[int, int, bytes]]:
        """Yields the start, end and placeholder of each match, in order."""
        for match in self._pattern.finditer(data):
            yield match.start(), match.end(), self._replacements[match[0]]

    def find_incomplete_match(self, data: bytes) -> int:
        """Returns the index from which more bytes could complete a match, or `len(data)`."""
        starts = {len(data)}
        for variant in self._replacements:
            index = data.find(variant[:1], max(0, len(data) - len(variant) + 1))
            while index >= 0:
                if variant.startswith(data[index:]):
                    starts.add(index)
                index = data.find(variant[:1], index + 1)
        if len(starts) > 1:
            for start, end, _ in self.find_matches(data):
                if min(starts) <= start:
                    break
                starts = {index for index in starts if index >= end}
        return min(starts)

    def create_stream(self) -> RedactionStream:
        return RedactionStream(self)


class RedactionStream:
    """The concatenated results equal `redact_bytes` of the full input, wherever it is split.

    `redactor` may be reassigned between chunks.
    """

    def __init__(self, redactor: Redactor) -> None:
        self.redactor = redactor
        self._pending = b""

    def feed(self, chunk: bytes) -> bytes:
        """Returns the bytes that are safe to show. Only a possible prefix of a secret is held."""
        if not self.redactor and not self._pending:
            return chunk
        data = self._pending + chunk
        index = self.redactor.find_incomplete_match(data)
        self._pending = data[index:]
        return self.redactor.redact_bytes(data[:index])

    def flush(self) -> bytes:
        """Call at the end of the stream. Flushing on a timeout would leak a slow secret."""
        data, self._pending = self._pending, b""
        return self.redactor.redact_bytes(data)


def _encode_text(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def _generate_variants(value: str) -> Iterator[str]:
    """Yields `value` as shells, serializers and a PTY commonly print it."""
    text = value.strip()
    if not text:
        return
    data = _encode_text(text)
    variants = {
        text,
        text.replace("\r\n", "\n"),
        " ".join(text.split()),  # echo $NAME
        text.replace("'", "'\\''"),  # set, set -x
        re.sub(r'(["$`\\])', r"\\\1", text),  # export -p
        re.sub(r"([ !\"$&'()*,;<>?\[\\\]^`{|}])", r"\\\1", text),  # printf %q
        json.dumps(text)[1:-1],
        json.dumps(text, ensure_ascii=False)[1:-1],
        quote(data),
        quote(data, safe=""),
        quote_plus(data),
        data.hex(),
        data.hex().upper(),
    }
    fragments = set(_generate_base64_fragments(_encode_text(value)))
    fragments.update(line.strip() for line in text.splitlines())
    variants.update(fragment for fragment in fragments if len(fragment) >= MIN_FRAGMENT_LENGTH)
    for variant in variants:
        yield variant
        yield variant.replace("\n", "\r\n")


def _generate_base64_fragments(data: bytes) -> Iterator[str]:
    for payload in (data, data + b"\n"):
        encoded = base64.b64encode(payload).decode()
        yield encoded
        yield base64.encodebytes(payload).decode().strip()
    # Inside a longer input, such as user:password, the encoding depends on the offset modulo 3.
    for offset in range(3):
        encoded = base64.b64encode(bytes(offset) + data).decode()
        fragment = encoded[(offset * 8 + 5) // 6 : (offset + len(data)) * 8 // 6]
        yield fragment
        yield fragment.replace("+", "-").replace("/", "_")
