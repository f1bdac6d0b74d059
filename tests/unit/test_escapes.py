import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from codriver.bridge.adapters.terminal.escapes import RESTORE, EscapeFilter

HARMFUL = [
    b"\x1b]52;c;aGk=\x07",
    b"\x1b]52;c;?\x1b\\",
    b"\x1b]0;title\x07",
    b"\x1b]1337;File=name=eA==:eA==\x07",
    b"\x1b[21t",
    b"\x1b[8;1;1t",
    b"\x1b[5i",
    b"\x1b[3J",
    b"\x1b[>1u",
    b"\x1b[?1;9999h",
    b"\x1bP$qm\x1b\\",
    b"\x1bP1000p\x1b\\",
    b"\x1b_Gf=100;eA==\x1b\\",
    b"\x1bZ",
    b"\x05",
    "\x9b".encode(),
]


def filter_chunks(*chunks):
    escapes = EscapeFilter()
    return b"".join(escapes.filter_output(chunk) for chunk in chunks)


@pytest.mark.parametrize("sequence", HARMFUL)
def test_a_harmful_sequence_is_dropped_at_any_chunk_boundary(sequence):
    for split_index in range(len(sequence) + 1):
        assert filter_chunks(b"a" + sequence[:split_index], sequence[split_index:] + b"b") == b"ab"


def test_drawing_passes_byte_by_byte():
    drawn = "\x1b[?1049h\x1b[2J\x1b[3;4H\x1b[1;38;2;1;2;3mé漢\x1b(B\x1b[m\r\n\t\b\x1b[?25l".encode()
    assert filter_chunks(*(bytes([byte]) for byte in drawn)) == drawn


def test_only_live_queries_reach_the_terminal():
    assert filter_chunks(b"\x1bcold\x1b[6n\x1b[c", b"new\x1b[6n").endswith(b"oldnew\x1b[6n")


def test_an_unterminated_sequence_is_not_buffered_without_limit():
    assert filter_chunks(b"\x1b]52;c;", b"A" * 5000, b"\x07end").endswith(b"end")


FRAGMENTS = st.sampled_from([*HARMFUL, b"\x1b", b"]", b"[", b"52;", b"\\", b"\x07", b"\x9d", b"m"])


@settings(derandomize=True, max_examples=500, deadline=None)
@given(st.lists(st.lists(FRAGMENTS).map(b"".join)))
def test_what_is_left_never_joins_into_something_harmful(chunks):
    text = filter_chunks(*chunks).decode().replace(RESTORE, "")
    assert not re.search(r"\x1b(?!\[[\d;]*m)|[\x05\x80-\x9f]", text)
