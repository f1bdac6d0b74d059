import base64
import json
import random
from urllib.parse import quote

import pytest

from codriver.sandbox.redaction import Redactor

VALUE = "pä55 w'o\"rd/$9+x"


def test_stream_output_is_independent_of_chunk_boundaries():
    generator = random.Random(1)
    for _ in range(500):
        values = {name: "".join(generator.choices("ab\n", k=5)) for name in "XY"}
        values["Z"] = values["X"] + "ba"
        redactor = Redactor(values)
        data = "".join(generator.choices([*values.values(), *"ab\r\n"], k=12)).encode()
        stream, output, index = redactor.create_stream(), b"", 0
        while index < len(data):
            size = generator.randint(1, 6)
            output += stream.feed(data[index : index + size])
            index += size
        assert output + stream.flush() == redactor.redact_bytes(data)


def test_stream_holds_back_only_a_possible_prefix():
    stream = Redactor({"KEY": "hunter2-hunter3"}).create_stream()
    assert stream.feed(b"Password: ") == b"Password: "
    assert stream.feed(b"is hunt") == b"is "
    assert stream.feed(b"ing; hunter2-") == b"hunting; "
    assert stream.feed(b"hunter3") == b"[secret KEY]"
    assert stream.flush() == b""


def test_empty_redactor_returns_its_input():
    data = b"any output"
    assert Redactor().create_stream().feed(data) is data


@pytest.mark.parametrize(
    "encoded",
    [
        VALUE,
        json.dumps(VALUE)[1:-1],
        quote(VALUE, safe=""),
        VALUE.encode().hex(),
        base64.b64encode(VALUE.encode()).decode(),
        base64.b64encode(VALUE.encode() + b"\n").decode(),
        VALUE.replace("'", "'\\''"),
    ],
)
def test_common_encodings_are_redacted(encoded):
    assert Redactor({"KEY": VALUE}).redact_text(f"<{encoded}>") == "<[secret KEY]>"


@pytest.mark.parametrize("user", ["a", "ab", "abc"])
def test_basic_auth_header_is_redacted_at_every_alignment(user):
    header = base64.b64encode(f"{user}:{VALUE}".encode()).decode()
    assert "[secret KEY]" in Redactor({"KEY": VALUE}).redact_text(header)


def test_multiline_value_is_redacted_under_crlf_and_line_by_line():
    redactor = Redactor({"KEY": "first-line\nsecond-line\n"})
    assert redactor.redact_bytes(b"first-line\r\nsecond-line\r\n") == b"[secret KEY]\r\n"
    assert redactor.redact_text("2: second-line") == "2: [secret KEY]"
