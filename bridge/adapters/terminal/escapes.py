"""Filters a sandbox's output, so that it can only draw on the user's terminal."""

import codecs
import re

RESET = "\x1bc"
# Undoes every mode that the filter lets through, and leaves the screen's contents alone.
RESTORE = (
    "\x1b7\x1b[?6;1047l\x1b[r\x1b8"
    "\x1b[?1;1000;1002;1003;1006;2004;2026l\x1b[?7;25h\x1b[4l\x1b[0 q\x1b>\x1b(B\x0f\x1b[m"
)
MAX_SEQUENCE_LENGTH = 4096

_MODE = "(?:1|6|7|12|25|47|1000|1002|1003|1006|1047|1048|1049|2004|2026)"
_DRAWING_SEQUENCE = re.compile(
    rf"""\x1b(?: \[[\d;:]*[@A-ILMPSTXZ`abdefmrsu] | \[[012]?[JK] | \[4[hl] | \[\d?\ q
               | \[\?{_MODE}(?:;{_MODE})*[hl] | [78DEM=>] | [()][0B] )""",
    re.VERBOSE | re.ASCII,
)
# Cursor position, status and device attribute queries. Their replies contain only numbers.
_QUERY_SEQUENCE = re.compile(r"\x1b\[(?:[56]n|>?0?c)")
_SEQUENCE = re.compile(
    r"""\x1b(?: \[[ -?]*[@-~] | [\]PX^_][^\x07\x1b]*(?:\x07|\x1b\\) | [ -/]*[0-~] )
      | [\x00-\x06\x10-\x1f\x7f-\x9f]""",
    re.VERBOSE,
)
_UNFINISHED = re.compile(r"\x1b(?:\[[ -?]*|[\]PX^_][^\x07\x1b]*\x1b?|[ -/]*)\Z")


class EscapeFilter:
    """Passes text and an allowlist of sequences. Drops titles, clipboard access and the rest."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._pending = ""

    def filter_output(self, data: bytes) -> bytes:
        # A chunk that starts with a reset is a replay, and its queries were already answered.
        replayed = data.startswith(RESET.encode())
        text = ("" if replayed else self._pending) + self._decoder.decode(data)
        unfinished = _UNFINISHED.search(text, max(0, len(text) - MAX_SEQUENCE_LENGTH))
        end = unfinished.start() if unfinished else len(text)
        self._pending = text[end:]

        def filter_sequence(match: re.Match[str]) -> str:
            sequence = match[0]
            if sequence == RESET:
                # A real reset may also erase the user's scrollback.
                return RESTORE + "\x1b[H\x1b[2J"
            is_allowed = _DRAWING_SEQUENCE.fullmatch(sequence) or (
                not replayed and _QUERY_SEQUENCE.fullmatch(sequence)
            )
            return sequence if is_allowed else ""

        return _SEQUENCE.sub(filter_sequence, text[:end]).encode()
