import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from codriver.sandbox.screen import OutputRenderer, render_screen

LOG = "".join(f"line {index}\n" for index in range(500))


def render_output(text, rows=10, cols=20):
    renderer = OutputRenderer()
    renderer.feed(text.replace("\n", "\r\n").encode())
    return renderer.take_text(rows, cols)


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        ("\x1b[31mplain\x1b[m\n", None),
        ("found 12500\x1b[1;11H7", "found 12507"),
        ("name\x1b[10Gport\n", "name     port\n"),
        ("a 0%\nb 0%\n\x1b[2A\x1b[2Ka 9%\n\x1b[2Kb 9%\n", "a 9%\nb 9%\n"),
        ("before\n\x1b[H\x1b[2J\x1b[3Jafter\n", "before\nafter\n"),
        ("before\n\x1b[?1049hframe 1\x1b[1;7H2\x1b[?1049l", "before\nframe 2"),
        ("x" * 50 + "\n1\x1b[1D2\n", "x" * 50 + "\n2\n"),
        ("=\x1b[4b\n", "=====\n"),
        (f"{LOG}0%\n\x1b[A9%\n{LOG}", f"{LOG}9%\n{LOG}"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_output_has_the_final_state_of_each_line(raw, expected):
    assert render_output(raw) == expected


def test_a_screen_has_only_the_visible_lines():
    assert render_screen(b"1\r\n2\r\n3\r\n4\x1b[1;3Hx", 3, 10) == "2 x\n3\n4"


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(st.sampled_from(["\x1b[", "\x1b", *"0129;?ABHJKLMPXbgr@\n\b\t日\u0301 "])))
def test_any_escape_sequence_renders_as_text(parts):
    raw = "\x1b[H" + "".join(parts)
    assert "\x1b" not in render_output(raw) + render_screen(raw.encode(), 5, 5)
