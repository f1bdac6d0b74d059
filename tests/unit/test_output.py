import pytest

from codriver.sandbox.output import (
    MAX_LINE_BYTES,
    OutputBuffer,
    OutputCleaner,
    clean_output,
    printable,
    truncate_middle,
)


@pytest.mark.parametrize(
    ("raw", "text"),
    [
        (b"a\r\nb\r\r\n", "a\nb\n"),
        (b"\x1b[1;31mred\x1b[m\x1b(B\x07", "red"),
        (b"\x1b]8;;http://x\x1b\\link\x1b]8;;\x07", "link"),
        (b"\x1b]0;never closed\r\nkept", "0;never closed\nkept"),
        (b" 10%\r 55%\r100%\r\ndone", "100%\ndone"),
        (b"working\r\x1b[K\nkept\x1b[K", "\nkept"),
        (b"1/3\x1b[2K\x1b[1G3/3\r", "3/3"),
        ("wait é\b/\b-\bok".encode(), "wait ok"),
        (b"a.test\r up\r\n10.0.0.1/8\r 10.0.0.2/8", "a.test\r up\n10.0.0.1/8\r 10.0.0.2/8"),
        (b"Server: x\r runs an old release\r\n", "Server: x\r runs an old release\n"),
        (b"12500\b\b\b6\r\nab\b \b", "12600\na"),
        (b"12500\x1b[1;5H7", "12500 7"),
        (b"caf\xe9\0", "caf\ufffd\0"),
    ],
)
def test_clean_output(raw, text):
    assert clean_output(raw) == text


@pytest.mark.parametrize("chunk", [b"x" * 4096, b"\rprogress" * 500])
def test_the_partial_line_is_bounded(chunk):
    cleaner = OutputCleaner()
    for _ in range(1000):
        cleaner.feed(chunk)
        assert len(cleaner.partial_line) <= MAX_LINE_BYTES


def test_the_buffer_keeps_head_and_tail_above_its_limit():
    complete, truncated = OutputBuffer(10), OutputBuffer(10)
    for digit in b"0123456789":
        complete.append(bytes([digit]))
    truncated.append(b"01234abc56789")
    assert complete.take_text() == "0123456789"
    assert truncated.take_text() == "01234\n[... 3 characters left out ...]\n56789"


def test_truncate_middle_counts_omitted_lines():
    text = "".join(f"line {n}\n" for n in range(1000))
    lines = truncate_middle(text, 200, "/run/all.txt").splitlines()
    (note,) = [line for line in lines if not line.startswith("line ")]
    assert (lines[0], lines[-1]) == ("line 0", "line 999")
    assert f"{1000 - len(lines) + 1} lines" in note and "/run/all.txt" in note
    assert truncate_middle(text, len(text)) == text


def test_truncate_middle_distinguishes_binary_from_text():
    assert truncate_middle(clean_output(bytes(range(256)) * 4), 5000).startswith("[binary data")
    for text in ("caf\ufffd au lait\n" * 50, "./notes.txt\0" * 50, "日本語\n" * 50):
        assert truncate_middle(text, 5000) == text


def test_printable_escapes_invisible_characters():
    assert printable("a\x1b[2J\r\x9b\u202e\u200b\u2028") == r"a\x1b[2J\r\x9b\u202e\u200b\u2028"
    assert printable("naïve\t日本 🚀\n") == "naïve\t日本 🚀\n"


@pytest.mark.parametrize("line", ["{}\n", "行 {}\n"])
@pytest.mark.parametrize("limits", [(8000, 2000), (8000, 7900), (20_000, 3000, 300)])
def test_repeated_truncation_counts_the_original_text(line, limits):
    original = "".join(map(line.format, range(50_000)))
    buffer = OutputBuffer(100_000)
    buffer.append(original.encode())
    for text in (original, buffer.take_text()):
        for limit in limits:
            text = truncate_middle(text, limit, "/run/all.txt" if limit == limits[0] else None)
        head, tail = text[: text.index("\n[")], text[text.index("]\n") + 2 :]
        omitted = original.removeprefix(head).removesuffix(tail)
        line_count = omitted.count("\n") - 1
        assert f"[… {line_count:,} lines, {len(omitted):,} characters left out;" in text
