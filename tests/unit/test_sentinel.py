"""Decoding is independent of chunk boundaries, and no output becomes an exit exit_code."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from codriver.sandbox.agent.sentinel import MAX_REPORT_BYTES, ReportDecoder, parse_sentinel
from codriver.sandbox.output import OutputCleaner, clean_output
from codriver.sandbox.rpc import frames

NONCE = "0123456789abcdef"
seeded = settings(derandomize=True, max_examples=100, deadline=None, database=None)
lookalikes = st.sampled_from(
    [
        frames.encode_frame(1, ["result", {"exit_code": 0}]),
        f"\0end {NONCE} 0 /\0".encode(),
        *(b"\r", b"\n", b"\x08", b"\x1b[31m", b"\x1b]0;title\x07", b"\x1b", "€🚀".encode()),
    ]
)
outputs = st.lists(st.binary(max_size=8) | lookalikes, max_size=12).map(b"".join)


def iter_splits(stream):
    yield [bytes([byte]) for byte in stream]
    for index in range(len(stream) + 1):
        yield [stream[:index], stream[index:]]


@seeded
@given(outputs, st.integers(0, 255))
def test_any_output_split_at_any_byte_gives_the_same_result(output, exit_code):
    result_frame = frames.encode_frame(1, ["result", {"exit_code": exit_code}])
    for chunks in iter_splits(frames.encode_frame(1, data=output) + result_frame):
        decoder = frames.FrameDecoder()
        assert [frame for chunk in chunks for frame in decoder.feed(chunk)] == [
            frames.Frame(1, b"", output),
            frames.Frame(1, b'["result", {"exit_code": %d}]' % exit_code, b""),
        ]


@seeded
@given(outputs)
def test_cleaning_does_not_depend_on_chunk_boundaries(output):
    for chunks in iter_splits(output):
        cleaner = OutputCleaner()
        text = b"".join([*map(cleaner.feed, chunks), cleaner.flush()]).decode(errors="replace")
        assert text == clean_output(output)
        assert not {"\x1b", "\x08"} & set(text)


@seeded
@given(outputs, st.integers(0, 255), st.text(st.characters(codec="utf-8", min_codepoint=1)))
def test_only_the_current_nonce_ends_a_command(noise, exit_code, directory):
    current_nonce = "fedcba9876543210"
    for chunks in iter_splits(
        noise + f"\0end {current_nonce} {exit_code} /{directory}\0".encode() + noise
    ):
        reports = ReportDecoder()
        texts = [text for chunk in chunks for kind, text in reports.feed(chunk) if kind == "end"]
        ends = [end for text in texts if (end := parse_sentinel(text, current_nonce))]
        assert ends == [(exit_code, f"/{directory}")]


def test_an_oversized_report_is_truncated_and_the_next_is_read():
    reports = ReportDecoder()
    for _ in range(100):
        assert reports.feed(b"x" * 50_000) == []
    long, end = reports.feed(b"\0end 1 2 /\0")
    assert len(long[0]) == MAX_REPORT_BYTES
    assert end == ("end", "1 2 /")


def test_a_huge_frame_is_refused_from_its_header():
    with pytest.raises(ValueError, match="the maximum is"):
        frames.FrameDecoder().feed(b"\xff" * 12)
