"""The MCP server, through the SDK's client: `codriver mcp` on stdio, and `/mcp` over HTTP."""

import asyncio
import json
import re
from contextlib import asynccontextmanager

import httpx
import httpx2
import pytest
from mcp import Client, MCPError, StdioServerParameters, types
from mcp.client.streamable_http import streamable_http_client

from codriver.bridge.adapters.mcp.local_socket import open_local_socket
from codriver.bridge.room import events as e
from codriver.bridge.room.permissions import OWNER
from codriver.bridge.room.room import Room
from tests.support.process import COMMAND, build_environment, codriver, remove_persistent_sandboxes
from tests.support.room import command_succeeds, expect_refusal, get_events, send_message
from tests.support.scripted import make_shell_call
from tests.support.waiting import wait_until
from tests.support.web_room import model, module_room, room  # noqa: F401

# ruff: noqa: F811


def connect_stdio(home, **variables):
    environment = build_environment(home, **variables)
    parameters = StdioServerParameters(command=COMMAND, args=["mcp"], env=environment)
    return Client(parameters, client_info=types.Implementation(name="my agent", version="1"))


@asynccontextmanager
async def connect_http(link, mode="auto"):
    base_url, token = link.split("#")
    headers = {"Authorization": f"Bearer {token}"}
    async with (
        httpx2.AsyncClient(headers=headers, timeout=60, trust_env=False) as http,
        Client(streamable_http_client(base_url + "mcp", http_client=http), mode=mode) as client,
    ):
        yield client


async def call_tool(client, name, is_error=False, **arguments):
    result = await client.call_tool(name, arguments)
    assert result.is_error == is_error, result
    return result.content[0].text


@pytest.fixture
async def link(room):
    """The link of the granted member `scout`."""
    link = room.invite_member(OWNER, "scout")
    await room.set_granted(OWNER, room.find_member("scout"), True)
    await send_message(room, "/grant ai")
    return link


async def test_stdio_serves_a_room_without_a_model(tmp_path, image):
    variables = {"CODRIVER_IMAGE": image, "CODRIVER_MODEL_URL": "http://127.0.0.1:1/v1"}
    try:
        async with connect_stdio(tmp_path, **variables) as client:
            assert {tool.name for tool in (await client.list_tools()).tools} == {
                *("run_shell", "send_input", "read_file", "write_file", "edit_file"),
                *("report_finding", "run_task", "get_scope", "get_report"),
            }
            await call_tool(client, "write_file", path="a.txt", content="one\n")
            await call_tool(client, "edit_file", path="a.txt", old_text="one", new_text="two")
            assert "two" in await call_tool(client, "read_file", path="a.txt")
            await call_tool(client, "read_file", is_error=True, path="missing.txt")
            assert "command" in await call_tool(client, "run_shell", is_error=True)
            await call_tool(client, "run_shell", command="read x; echo got $x", terminal="t")
            text = await call_tool(client, "send_input", terminal="t", text="it\n")
            assert "exit=0" in text and "got it" in text and "[step 7]" in text
            result = json.loads(await call_tool(client, "run_task", task="list the files"))
            assert result["reason"] == "model_error"
            with pytest.raises(MCPError, match="unknown tool"):
                await client.call_tool("set_scope", {})
        assert "task 1 from my-agent" in codriver("log", home=tmp_path).stdout
    finally:
        remove_persistent_sandboxes(tmp_path)


async def test_attached_agent_is_subject_to_scope_and_approval(room):
    async with open_local_socket(room), connect_stdio(room.settings.home) as client:
        # The scope is empty, so the packet never leaves the sandbox's network namespace.
        text = await call_tool(client, "run_shell", command="echo > /dev/tcp/10.77.0.9/8000")
        assert "exit=1" in text and "the firewall refused 10.77.0.9:8000" in text
        silent_command = "bash -c 'echo > /dev/tcp/10.77.0.9/81; exit 0' 2> /dev/null"
        text = await call_tool(client, "run_shell", command=silent_command)
        assert text == "exit=0\n[step 2]"
        assert "refused 10.77.0.9:81" in await call_tool(client, "run_shell", command="true")
        await send_message(room, "/grant ai ask")
        for name, decision in (("rejected", "/reject not today"), ("approved", "/approve")):
            call = asyncio.create_task(client.call_tool("run_shell", {"command": f"touch {name}"}))
            await wait_until(lambda: room.state.approval, "an approval request")
            assert not await command_succeeds(room, f"test -e {name}")
            await send_message(room, decision)
            assert (await call).is_error == (name == "rejected")
        assert await command_succeeds(room, "test -e approved -a ! -e rejected")
        report = await call_tool(client, "get_report")
        assert re.search(r"`my-agent` ran.*\s+```text\necho > /dev/tcp/10.77.0.9/8000", report)
        assert "Blocked, out of scope: `10.77.0.9:8000`" in report
        assert re.search(r"`my-agent` proposed.*did not run.*\s+```text\ntouch rejected", report)
        assert "`owner` rejected request" in report
        await send_message(room, "/revoke my-agent")
        assert "Refused" in await call_tool(client, "run_shell", is_error=True, command="true")


async def test_http_requires_a_token_and_both_grants(room):
    async with httpx.AsyncClient(trust_env=False) as http:
        assert (await http.post(room.base_url + "mcp", json={})).status_code == 401
    async with connect_http(room.invite_member(OWNER, "visitor")) as client:
        assert json.loads(await call_tool(client, "get_scope"))["scope"] == []
        for name, arguments in (("read_file", {"path": "a"}), ("get_report", {})):
            assert "Refused" in await call_tool(client, name, is_error=True, **arguments)
        await send_message(room, "/grant visitor")
        assert "/grant ai" in await call_tool(client, "run_shell", is_error=True, command="true")


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_cancelled_call_withdraws_its_request(room, link, mode):
    await send_message(room, "/grant ai ask")
    async with connect_http(link, mode) as client:
        call = asyncio.create_task(client.call_tool("run_shell", {"command": "touch late"}))
        await wait_until(lambda: room.state.approval, "an approval request")
        call.cancel()
        await wait_until(lambda: not room.state.tasks, "the end of the task")
        await expect_refusal(room, "/approve")
        await send_message(room, "/grant ai")
        assert "exit=1" in await call_tool(client, "run_shell", command="test -e late")


async def test_secrets_orders_and_undo_apply(room, link):
    await room.secrets.set_secret(OWNER, "TOKEN", "hunter2-value")
    async with connect_http(link) as client:
        text = await call_tool(client, "run_shell", command="echo $TOKEN | tee token.txt")
        text += await call_tool(client, "read_file", path="token.txt")
        assert text.count("[secret TOKEN]") == 2 and "hunter2" not in text
        await send_message(room, "/steer use port 81")
        text = await call_tool(client, "run_shell", is_error=True, command="touch dropped")
        assert "use port 81" in text
        await send_message(room, "/undo")
        assert await command_succeeds(room, "test ! -e token.txt -a ! -e dropped")
        assert "external agent" in await expect_refusal(
            room, f"/continue {room.state.last_task_id}"
        )


async def test_step_numbers_outlast_a_model_task(room, link, model):
    async with connect_http(link) as client:
        text = await call_tool(client, "run_shell", command="echo banner-1.2")
        step_number = int(text.rpartition("[step ")[2].partition("]")[0])
        model.replies += [make_shell_call("touch made"), "Created made."]
        text = await call_tool(client, "run_task", task="create made", checks=["test -e made"])
        assert json.loads(text)["outcome"] == "verified"
        assert get_events(room, e.TaskQueued)[-1].by.name == "scout"
        finding = dict.fromkeys(("title", "target", "description", "remediation"), "old server")
        finding["severity"] = "low"
        await call_tool(client, "report_finding", is_error=True, evidence=[999], **finding)
        await call_tool(client, "report_finding", evidence=[step_number], **finding)
    await send_message(room, "/finding accept 1")
    assert "banner-1.2" in codriver("report", "--findings", home=room.settings.home).stdout


def test_missing_extra_is_named(tmp_path):
    (tmp_path / "mcp.py").write_text("raise ImportError('mcp is not installed')")
    process = codriver("mcp", home=tmp_path / "home", PYTHONPATH=str(tmp_path))
    assert process.returncode == 2 and process.stdout == ""
    assert "mcp needs optional dependencies" in process.stderr and "pip install" in process.stderr


async def test_shutdown_ends_a_paused_agent_task(room_settings):
    """A restored task would hand the agent's task to the room's model."""
    async with Room.open(room_settings, "main") as room:
        room.set_ai_mode(OWNER, "ask")
        session = room.open_agent_session("agent")
        call = asyncio.create_task(room.call_tool(OWNER, session, "run_shell", {"command": "id"}))
        await wait_until(lambda: room.state.approval, "an approval request")
    assert "the server's exit interrupted it" in (await call).text
    assert not room.state.tasks
