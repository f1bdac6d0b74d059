import random

import pytest

from codriver.sandbox.protocol import FileError, SandboxError

# Ctrl-P Ctrl-Q is podman's key to detach.
BINARY = b"\x10\x11" + random.Random(0).randbytes(3_000_000)


@pytest.mark.parametrize("name", ["a/b/c", "-rf", "sp ace\n'$(x)*", "日本語", "x" * 255])
async def test_binary_content_round_trips_under_any_name(clean_sandbox, name):
    await clean_sandbox.write_file(name, BINARY)
    assert await clean_sandbox.read_bytes(name) == BINARY
    assert await clean_sandbox.read_bytes(name, 2_999_000, 500) == BINARY[2_999_000:2_999_500]
    assert (await clean_sandbox.exec("find -type f -printf %s")).output == str(len(BINARY))


async def test_paths_follow_the_shell_and_links(clean_sandbox):
    await clean_sandbox.run("mkdir sub; cd sub; ln -s /tmp/target link")
    assert await clean_sandbox.resolve_path("../sub/link") == "/tmp/target"
    assert await clean_sandbox.resolve_path("~/x") == "/root/x"
    await clean_sandbox.write_file("link", "")
    assert (await clean_sandbox.run("test -L link -a -f /tmp/target")).exit_code == 0


async def test_a_write_keeps_mode_and_owner_and_is_atomic(clean_sandbox):
    await clean_sandbox.run("echo old >f; chown nobody f; chmod 4750 f; exec 5<f")
    await clean_sandbox.write_file("f", "new é\r\n")
    assert await clean_sandbox.read_file("f") == "new é\r\n"
    assert (
        await clean_sandbox.run("stat -c '%a %U' f; cat <&5; ls -A")
    ).output == "4750 nobody\nold\nf\n"


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/etc", "directory"),
        ("fifo", "FIFO"),
        ("/dev/zero", "device"),
        ("/etc/passwd/x", "Not a directory"),
        ("loop", "symbolic links"),
        ("", "1 to 4095"),
        ("a\0b", "NUL"),
    ],
)
async def test_non_regular_files_and_invalid_paths_are_rejected(clean_sandbox, path, message):
    await clean_sandbox.exec("mkfifo fifo; ln -s loop loop")
    with pytest.raises(FileError, match=message):
        await clean_sandbox.read_bytes(path)
    with pytest.raises(FileError, match=message):
        await clean_sandbox.write_file(path, BINARY)


async def test_a_huge_file_is_read_only_in_parts(clean_sandbox):
    await clean_sandbox.exec("truncate -s 10G huge")
    with pytest.raises(FileError, match="in parts"):
        await clean_sandbox.read_bytes("huge")
    assert await clean_sandbox.read_bytes("huge", 9 << 30, 3) == b"\0\0\0"


async def test_stream_process_streams_stdin_and_stdout(clean_sandbox):
    async def generate_input():
        for _ in range(3):
            yield BINARY

    assert (
        b"".join(
            [chunk async for chunk in clean_sandbox.stream_process(["cat"], stdin=generate_input())]
        )
        == BINARY * 3
    )


async def test_stream_process_raises_if_the_process_or_stdin_fails(clean_sandbox):
    async def fail_after_one_chunk():
        yield b"half"
        raise KeyError("the source")

    with pytest.raises(SandboxError, match="exited 2.*No such file"):
        await anext(clean_sandbox.stream_process(["ls", "/no"]))
    with pytest.raises(SandboxError, match="cannot run nonesuch"):
        await anext(clean_sandbox.stream_process(["nonesuch"]))
    with pytest.raises(KeyError):
        await anext(
            clean_sandbox.stream_process(
                ["sh", "-c", "cat >/dev/null; touch ended"], stdin=fail_after_one_chunk()
            )
        )
    assert (await clean_sandbox.exec("ls")).output == ""


async def test_closing_a_stream_kills_its_process(clean_sandbox):
    chunks = clean_sandbox.stream_process(["yes"])
    await anext(chunks)
    assert (await clean_sandbox.exec("pgrep -cx yes")).output == "1\n"
    await chunks.aclose()
    assert (await clean_sandbox.exec("pgrep -cx yes")).output == "0\n"
