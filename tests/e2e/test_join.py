"""`codriver join` on a real pseudo-terminal. The room is served by this process."""

import asyncio
import io
import socket
from contextlib import asynccontextmanager

import pexpect
import pytest
from msgspec.structs import replace

from codriver.bridge.adapters.web.server import open_web_server
from codriver.bridge.room import limits
from tests.support import web_room
from tests.support.process import COMMAND, build_environment, codriver, remove_persistent_sandboxes
from tests.support.room import send_message, try_message
from tests.support.scripted import make_shell_call
from tests.support.waiting import wait_until
from tests.support.web import LINK, issue_owner_link

model, module_room, room = web_room.model, web_room.module_room, web_room.room


@asynccontextmanager
async def join_on_pty(link, home):
    env = build_environment(home, TERM="xterm", PROMPT_TOOLKIT_NO_CPR="1")
    child = pexpect.spawn(COMMAND, ["join", link], env=env, timeout=60, dimensions=(30, 100))
    child.logfile_read = io.BytesIO()
    try:
        await wait_for_text(child, "lists the commands")
        yield child
    finally:
        await asyncio.to_thread(child.close, force=True)


async def wait_for_text(child, text):
    await asyncio.to_thread(child.expect_exact, text)


async def create_invite_link(room, name):
    return LINK.search((await try_message(room, f"/invite {name}")).text)[0]


async def run_join(*args, **options):
    return await asyncio.to_thread(codriver, "join", *args, **options)


async def test_a_task_and_a_take_over(room, model, tmp_path):
    room.screen.append_output(b"\x1b[6n\x1b]52;c;b2xk\x07replayed\r\n")
    async with join_on_pty(await create_invite_link(room, "ann"), tmp_path) as ann:
        ann.send("/drive\r")
        await wait_for_text(ann, "only the owner and granted members")
        await try_message(room, "/grant ann")
        await try_message(room, "/grant ai")
        model.add_replies(make_shell_call(r"printf '\e]0;title\a%s\n' $((6*7))"), "DONE: 42")
        ann.send("/ai !multiply\r")
        await wait_for_text(ann, "done (step 2/50): 42")

        ann.send("/drive\r")
        await wait_for_text(ann, "replayed")
        ann.send(r"printf '\e]52;c;bmV3\a\e[?1000h'; stty size" + "\r")
        await wait_for_text(ann, "30 100")
        ann.setwinsize(20, 70)
        await wait_until(lambda: room.sandbox.terminal.size == (20, 70))
        ann.send("echo $((2+3))up; sleep 100\r")
        await wait_for_text(ann, "5up")
        ann.sendintr()
        ann.send("echo $((3+3))th\r")
        await wait_for_text(ann, "6th")
        ann.sendcontrol("]")
        await wait_for_text(ann, "ann released the keyboard")

        shown = ann.logfile_read.getvalue()
        assert b"\x1b]" not in shown and b"\x1b[6n" not in shown
        assert b"1000" in shown.rpartition(b"\x1b[?1000h")[2]

        ann.send("/drive\r")
        await wait_for_text(ann, "Ctrl-] hands it back")
        await try_message(room, "/release")
        await wait_for_text(ann, "owner took the keyboard from ann")
        await wait_for_text(ann, "keys are discarded")
        ann.send("late-keys\r\x1b:wq late-keys\r\x03\x1dback in the chat\r")
        await wait_for_text(ann, "<ann> back in the chat")
        assert "late-keys" not in repr(room.read_history(None, 100))
        await try_message(room, "/uninvite ann")
        await wait_for_text(ann, "revoked. Ask")
        await asyncio.to_thread(ann.expect, pexpect.EOF)
        assert ann.wait() == 2


async def test_a_password_is_typed_at_the_prompt_and_never_shown(room, model, tmp_path):
    model.add_replies(
        make_shell_call("read -sp 'Password: ' word; echo length ${#word}"), "DONE: length 8"
    )
    async with join_on_pty(issue_owner_link(room), tmp_path) as owner:
        owner.send("/grant ai log in\r")
        await wait_for_text(owner, "password (or /stop)>")
        owner.send("hunter2!\r")
        await wait_for_text(owner, "done (step 2/50): length 8")
        assert b"hunter2" not in owner.logfile_read.getvalue()
    assert "hunter2" not in repr((room.read_history(None, 100), model.requests))


async def test_password_prompts_suspend_a_draft(room, model, tmp_path):
    command = (
        "until [ -e start ]; do sleep .05; done; rm start;"
        "read -sp 'Password: ' a; read -sp 'Passwort: ' b; echo lengths ${#a} ${#b}"
    )
    model.add_replies(make_shell_call(command), "DONE: lengths 10 11")
    async with join_on_pty(issue_owner_link(room), tmp_path) as owner:
        owner.send("/grant ai log in twice\r")
        await wait_for_text(owner, "step 1/50")
        owner.send("my-draft")
        await wait_for_text(owner, "my-draft")
        await room.sandbox.exec("touch start")
        await wait_for_text(owner, "password (or /stop)>")
        owner.send("first-pass\r")
        await wait_for_text(owner, "owner answered the command")
        await wait_for_text(owner, "waits for a password")
        await wait_for_text(owner, "password (or /stop)>")
        owner.send("second-pass\r")
        await wait_for_text(owner, "done (step 2/50): lengths 10 11")
        owner.send("late-pass\r\x1d\r")
        await wait_for_text(owner, "<owner> my-draft")
        assert b"-pass" not in owner.logfile_read.getvalue()
    assert "-pass" not in repr((room.read_history(None, 100), model.requests))


async def test_secret_typed_ahead_of_the_reply_is_masked(room, tmp_path):
    async with join_on_pty(issue_owner_link(room), tmp_path) as owner:
        await wait_for_text(owner, ">")
        owner.send("/secret API_TOKEN\rtoken-value-1\r")
        await wait_for_text(owner, "set the secret API_TOKEN")
        assert (await room.sandbox.run("echo ${#API_TOKEN}")).output.strip() == "13"
        owner.send("/secret not a name\rtoken-value-2\r/secret remove API_TOKEN\r")
        await wait_for_text(owner, "removed the secret API_TOKEN")
        assert b"token-value" not in owner.logfile_read.getvalue()
    assert "token-value" not in repr(room.read_history(None, 100))


async def test_chat_masks_the_text_to_redact(model, image, tmp_path):
    env = build_environment(tmp_path, model, TERM="xterm", PROMPT_TOOLKIT_NO_CPR="1")
    child = pexpect.spawn(COMMAND, ["chat", "--image", image], env=env, timeout=60)
    try:
        await wait_for_text(child, "Ctrl-D leaves")
        child.send("it is leaked-text\r")
        await wait_for_text(child, "<owner> it is leaked-text")
        child.logfile_read = io.BytesIO()
        child.send("/redact\rleaked-text\r")
        await wait_for_text(child, "owner removed a text")
        assert b"leaked-text" not in child.logfile_read.getvalue()
    finally:
        await asyncio.to_thread(child.close, force=True)
        remove_persistent_sandboxes(tmp_path)


async def test_a_pipe_reports_tasks_that_are_queued_behind_an_approval(room, model, tmp_path):
    model.add_replies(make_shell_call("touch first"))
    script = "/grant ai ask\n/ai !first\n/ai !second\n"
    done = await run_join(home=tmp_path, input=script, CODRIVER_LINK=issue_owner_link(room))
    await send_message(room, "/revoke ai")
    assert done.returncode == 0 and "The queued tasks will not run" in done.stdout, done


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("/secret TOKEN\n", "needs a masked field"),
        ("!REDACT\n", "needs a masked field"),
        ("/grant ai\ncheck: false\n", "'check: false' did not run"),
        ("some chat\n Check : false\n", "'Check : false' did not run"),
    ],
)
async def test_a_pipe_stops_at_a_line_that_it_cannot_send(room, tmp_path, script, cause):
    done = await run_join(
        home=tmp_path, input=f"{script}next-line\n", CODRIVER_LINK=issue_owner_link(room)
    )
    assert (done.returncode, cause in done.stderr) == (2, True), done.stderr
    assert "next-line" not in repr(room.read_history(None, 100))


async def test_a_late_check_in_a_pipe_is_an_error(room, model, tmp_path):
    model.add_replies(make_shell_call("echo early"), "DONE: early")
    env = build_environment(tmp_path, CODRIVER_LINK=issue_owner_link(room))
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
    process = await asyncio.create_subprocess_exec(COMMAND, "join", env=env, **pipes)
    process.stdin.write(b"/grant ai say early\n")
    await asyncio.wait_for(process.stdout.readuntil(b"(step 2/50): early"), 60)
    _, stderr = await process.communicate(b"check: false\n")
    assert process.returncode == 2 and b"'check: false' did not run" in stderr


async def test_it_reconnects_without_lost_or_duplicate_entries(room, tmp_path):
    base = room.base_url
    with socket.create_server(("127.0.0.1", 0)) as free:
        settings = replace(room.settings, port=free.getsockname()[1])
    server = open_web_server([room], settings)
    await server.__aenter__()
    link, room.base_url = issue_owner_link(room), base
    async with join_on_pty(link, tmp_path) as child:
        await try_message(room, "said before")
        await wait_for_text(child, "said before")
        await server.__aexit__(None, None, None)
        await wait_for_text(child, "connection is lost")
        await try_message(room, "said meanwhile")
        async with open_web_server([room], settings):
            room.base_url = base
            await wait_for_text(child, "said meanwhile")
        assert child.logfile_read.getvalue().count(b"said before") == 1


async def test_a_pipe_waits_for_its_task(room, model, tmp_path):
    model.add_replies(make_shell_call("sleep 1.2; echo piped"), "DONE: piped")
    talk = "".join(f"line {number}\n" for number in range(limits.MESSAGE_BURST + 1))
    lines = f"\ufeff/drive\r\n{talk}/grant ai\n/ai !go\r\n\r\ncheck: true\n/report"
    done = await run_join(home=tmp_path, input=lines, CODRIVER_LINK=issue_owner_link(room))
    assert done.returncode == 0, done.stderr
    assert "needs a terminal" in done.stdout and "verified (step 2/50): piped" in done.stdout
    assert "Too fast" not in done.stdout
    assert done.stdout.index("verified (step 2/50): piped") < done.stdout.index("\n# ")


async def test_bad_links(room, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for link, status, remediation in (
            (room.base_url, 2, "whole link"),
            (room.base_url + "#wrong", 2, "not valid"),
            (f"http://127.0.0.1:{closed.getsockname()[1]}/#x", 3, "server runs"),
        ):
            done = await run_join(link, home=tmp_path)
            assert (done.returncode, remediation in done.stderr) == (status, True), done.stderr
