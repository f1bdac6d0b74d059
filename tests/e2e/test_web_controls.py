"""The page's controls, used by two members at desktop and phone widths, and checked by axe-core."""

import threading
from pathlib import Path

import pytest
from playwright.async_api import expect

from codriver.bridge.room.events import Said
from codriver.bridge.room.permissions import OWNER
from tests.support import browser as browser_support
from tests.support import web_room
from tests.support.browser import (
    DESKTOP,
    PHONE,
    acquire_control,
    assert_accessible,
    click_button,
    expect_screen_text,
    expect_text,
    find_card,
    open_tab,
    select_tab,
    send_message,
)
from tests.support.room import try_message
from tests.support.scripted import make_shell_call, make_tool_call
from tests.support.standing_replies import is_review_request, make_review
from tests.support.waiting import wait_until

model, module_room, room = web_room.model, web_room.module_room, web_room.room
browser, owner = browser_support.browser, browser_support.owner
SETTINGS = {"parallel_tasks": 2}
MARKDOWN = """## Open ports
| Port | Service |
|---|---|
| 80 | **http** <img src=x onerror=alert(1)> |

1. Build it in ~/a and ~/b:
   ```c++
   int main() { return 1 < 2; }\x1b[2K
   ```

<script>alert(1)</script>

![pixel](http://127.0.0.1:9/p.png) [run](javascript:alert(1)) [bank.test](http://other.test/)
"""
RECORD_NOTIFICATIONS = """
globalThis.notifications = [];
document.hasFocus = () => false;
globalThis.Notification = class {
    static permission = "granted";
    constructor(title, { body }) { notifications.push(this.body = body); }
    close() { notifications.splice(notifications.indexOf(this.body), 1); }
};"""


async def submit_field(page, label, text):
    field = page.get_by_role("textbox", name=label)
    await field.fill(text)
    async with page.expect_response("**/api/operations/*"):
        await field.press("Enter")


async def submit_task(page, text, check=""):
    await page.get_by_role("radio", name="Task").check()
    await page.locator("#check-input").fill(check)
    await submit_field(page, "Message", text)


async def invite_granted_member(room, name):
    link = room.invite_member(OWNER, name)
    await room.set_granted(OWNER, room.find_member(name), True)
    return link


def wait_for_file(name):
    return f"until [ -e {name} ]; do sleep .05; done; rm {name}"


@pytest.mark.parametrize(
    ("viewport", "name"), [(DESKTOP, "ann"), (PHONE, "w" * 32)], ids=["desktop", "phone"]
)
async def test_room_panel_controls(browser, room, viewport, name):
    async with open_tab(browser, room.issue_owner_link(), viewport=viewport) as page:
        await expect(page.locator("#welcome")).to_be_visible()
        await assert_accessible(page)
        await page.locator("#message-input").fill("my draft")
        await select_tab(page, "Room")
        await submit_field(page, "Name of a new member", name)
        old_link = await page.locator("dialog pre").inner_text()
        await click_button(page, "Close")
        row = page.locator("#members li", has_text=name)
        async with open_tab(browser, old_link, viewport=viewport) as guest:
            await select_tab(guest, "Room")
            await expect_text(guest, "you · guest", "#members")
            buttons = guest.locator("#room-panel section:not(#browser-section) button:visible")
            await expect(buttons).to_have_count(0)
            await click_button(row, "Grant")
            await expect(row.get_by_role("button", name="Revoke")).to_be_focused()
            await expect(row.get_by_role("button", name="Revoke")).to_be_in_viewport(ratio=1)
            await submit_field(guest, "New note", "<b>stay quiet</b>")
            await click_button(row, "New link")
            await click_button(page, "Make a new link")
            assert await page.locator("dialog pre").inner_text() != old_link
            await assert_accessible(page)
            await click_button(page, "Close")
            await expect_text(guest, "revoked", "#unauthorized")

        await expect_text(page, "<b>stay quiet</b>", "#notes")
        await submit_field(page, "Targets to add", "http://")
        await expect(page.locator("#toast .error")).to_be_in_viewport()
        await click_button(page, "Dismiss")
        await submit_field(page, "Targets to add", "192.0.2.1:80, 192.0.2.2")
        await expect(page.locator("#scope code")).to_have_text(["192.0.2.1:80", "192.0.2.2"])
        await submit_field(page, "Name of a secret", "LAB_KEY")
        await page.keyboard.type("value-of-the-key\n")
        await expect_text(page, "$LAB_KEY", "#secrets")
        await assert_accessible(page)
        async with page.expect_download() as download:
            await click_button(page.locator("#record-section"), "Markdown")
        assert "LAB_KEY" in Path(await (await download.value).path()).read_text()

        for subject in ("192.0.2.1:80", "192.0.2.2", "LAB_KEY", "note", name):
            await page.get_by_role("button", name=f"Remove {subject}").click()
        await click_button(page, "Remove member")
        await expect(row).to_have_count(0)
        await expect(page.locator("#scope li, #notes li, #secrets li")).to_have_count(0)
        await page.reload()
        await expect(page.locator("#message-input")).to_have_value("my draft")


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])
async def test_approve_steer_answer_and_continue(browser, room, model, viewport):
    name = f"tester{viewport['width']}"
    room.set_ai_mode(OWNER, "ask")
    model.add_replies(
        make_shell_call("rm -rf /workspace"),
        make_tool_call("write_file", path=name, content="port 8080 is open\n"),
        "ASK: Which <i>file</i> next?",
        make_shell_call(f"seq 100; cat {name}"),
        "DONE: port `8080` is open.",
    )
    async with (
        open_tab(browser, "about:blank", viewport=viewport) as page,
        open_tab(browser, await invite_granted_member(room, name), viewport=viewport) as member,
    ):
        await page.add_init_script(RECORD_NOTIFICATIONS)
        await page.goto(room.issue_owner_link())
        await select_tab(page, "Room")
        await submit_task(member, f"find the port for {name}", f"test -s {name}")
        card = find_card(member, f"find the port for {name}")
        await expect(page.locator(".approval")).to_be_in_viewport()
        task_id = room.state.running.number
        assert await page.evaluate("notifications") == [f"Task {task_id} waits for your approval"]
        await submit_field(page, "Reason for rejecting", "22 files live there")
        await expect_text(page, "+port 8080", ".approval")
        assert "22 files live there" in str(model.requests[-1])
        await assert_accessible(page)
        await click_button(page, "Approve")

        await expect(card).to_contain_text("Which <i>file</i> next?")
        await expect(card.locator(".call-preview .added").last).to_have_text("+port 8080 is open")
        assert await page.evaluate("document.activeElement !== document.body")
        await assert_accessible(member)
        await submit_field(member, f"Answer task {task_id}", "the same one")
        await expect_text(page, "seq 100", ".approval")
        assert "the same one" in str(model.requests[-1])
        await click_button(page, "Approve")
        await expect(card.locator(".badge")).to_contain_text("Verified")
        await page.wait_for_function("() => !notifications.length")

        await click_button(page, "Granted")
        model.add_replies(
            make_shell_call(f"cat {name}; {wait_for_file('go')}"), "DONE: port 8080 is open"
        )
        await click_button(card, "Continue…")
        await submit_field(member, f"Continue task {task_id}", "look again")
        await expect(card.locator(".streaming .output")).to_contain_text("port 8080")
        await submit_field(member, f"Steer task {task_id}", "then be brief")
        await room.sandbox.exec("touch go")
        await expect(card.locator(".badge")).to_have_count(2)
        assert "then be brief" in str(model.requests[-1])
        await assert_accessible(member)

        step = card.locator(".steps > .step", has_text="seq 100")
        await step.locator("summary").click()
        await expect(step.locator(".output")).to_be_visible()
        await expect(step.locator("summary")).to_be_in_viewport()
        await select_tab(page, "Terminal")
        await click_button(page, "Undo")
        notice = page.locator("#toast" if viewport == PHONE else ".event.restored").last
        await expect(notice).to_contain_text("restored files")


async def test_claim_links_to_its_line_in_any_task(room, model, owner, monkeypatch):
    room.set_ai_mode(OWNER, "auto")
    command = "seq 100; echo port $((8000+443)) is open; seq 100"
    model.add_replies(make_shell_call("true"), make_shell_call(command), "DONE: port 8443 is open")
    review = make_review(("supported", 2, "port 8443 is open"))
    monkeypatch.setattr(
        model, "find_standing_reply", lambda body: is_review_request(body) and review
    )
    await submit_task(owner, "which port is open?")
    card = find_card(owner, "which port is open?")
    await expect(card.locator(".review")).to_contain_text("Reviewed by scripted")
    for viewport in (PHONE, DESKTOP):
        await owner.set_viewport_size(viewport)
        await card.locator(".claims button").first.click()
        await expect(card.locator(".output mark")).to_contain_text("8443")
        await expect(card.locator(".output mark")).to_be_in_viewport()
        await assert_accessible(owner)

    task_id, first_seq = room.state.last_task_id, room.state.seq + 1
    for number in range(210):
        room.event_log.record_event(Said(OWNER, f"filler {number}"))
    await owner.reload()
    await expect_text(owner, "filler 209")
    navigate = "async ([name, ...args]) => (await import('./static/navigation.js'))[name](...args)"
    await owner.evaluate(navigate, ["jumpToStep", task_id, 2, "8443 is open"])
    await expect(owner.locator("dialog .output mark")).to_be_in_viewport()
    await owner.evaluate(navigate, ["jumpToEntry", {"seq": first_seq}, "filler 0"])
    await expect(owner.locator("dialog .highlighted mark")).to_have_text("filler 0")


async def test_parallel_and_queued_tasks(room, model, owner):
    room.set_ai_mode(OWNER, "auto")
    await invite_granted_member(room, "cy")
    for number, member in enumerate([OWNER, room.find_member("cy")]):
        model.add_replies(make_shell_call(f"echo job-{number}; sleep 500"))
        room.submit_task(member, f"parallel {number}")
        output = find_card(owner, f"parallel {number}").locator(".output")
        await expect(output).to_contain_text(f"job-{number}")
    for number in range(6):
        room.submit_task(OWNER, f"queued {number}")
    await expect(owner.locator("#activity .queued")).to_have_count(6)
    await expect(owner.locator("#activity .queued").first).to_contain_text("waits for task")
    await expect(owner.locator("#activity .busy")).to_have_count(2)
    for viewport in (DESKTOP, PHONE):
        await owner.set_viewport_size(viewport)
        await expect(output).to_be_in_viewport()
        await assert_accessible(owner)
    await click_button(owner.locator("#activity .queued").first, "Drop")
    await expect(find_card(owner, "queued 0").locator(".badge")).to_contain_text("Stopped")


async def test_question_shows_progress_and_safe_markdown(browser, room, model):
    may_answer = threading.Event()
    model.add_replies(lambda _: may_answer.wait(60) and MARKDOWN)
    clipboard = ["clipboard-read", "clipboard-write"]
    async with open_tab(browser, room.invite_member(OWNER, "asker"), permissions=clipboard) as page:
        await expect_text(page, "you · guest", "#members")
        await expect(page.get_by_role("radio")).to_have_count(2)
        await page.get_by_role("radio", name="Question").check()
        await submit_field(page, "Message", "what is open?")
        await expect_text(page, "The AI is answering asker", "#activity")
        may_answer.set()
        answer = page.locator(".message", has_text="Open ports")
        await expect(answer.locator("td strong")).to_have_text("http")
        for text in ("<img src=x", "<script>", "![pixel]", "[run](javascript:", "~/a and ~/b"):
            await expect(answer).to_contain_text(text)
        await expect(answer.locator("img, script")).to_have_count(0)
        await expect(answer.locator("a")).to_have_attribute("href", "http://other.test/")
        await expect(answer).to_contain_text("bank.test (other.test)")
        await click_button(answer, "Copy")
        await expect(answer.get_by_role("button")).to_have_text("Copied")
        copied = await page.evaluate("navigator.clipboard.readText()")
        assert copied == "int main() { return 1 < 2; }\\u{1b}[2K"
        for viewport in (DESKTOP, PHONE):
            await page.set_viewport_size(viewport)
            await assert_accessible(page)
        for text in (">" * 200 + " deeply nested", "**a _" * 1500 + " **unbalanced**"):
            await try_message(room, text)
            await expect(page.locator(".message .prose").last).to_have_text(text)


async def test_named_terminals(browser, room, model, owner):
    room.set_ai_mode(OWNER, "auto")
    model.add_replies(make_shell_call("python3 -q", terminal="repl", wait=10), "DONE: started")
    await submit_task(owner, "start a REPL")
    repl_tab = owner.locator("#terminal-tabs").get_by_role("tab", name="repl")
    await expect(repl_tab).to_contain_text("waits")
    await repl_tab.click()
    await expect_screen_text(owner, ">>>")
    async with open_tab(browser, await invite_granted_member(room, "bo"), viewport=PHONE) as bo:
        await select_tab(bo, "Terminal")
        await click_button(bo, "New terminal")
        await submit_field(bo, "Name of the terminal", "scratch")
        await expect_text(bo, "You have the keyboard", "#driver")
        await bo.keyboard.type("echo in-$((2+3))\n")
        await expect_screen_text(bo, "in-5")
        await assert_accessible(bo)
        heights = await bo.locator("button:visible").evaluate_all(
            "(buttons) => buttons.map((button) => button.offsetHeight)"
        )
        assert min(heights) >= 44

        await owner.reload()
        await expect(repl_tab).to_have_attribute("aria-selected", "true")
        await expect_screen_text(owner, ">>>")
        await assert_accessible(owner)
        scratch_tab = owner.locator("#terminal-tabs").get_by_role("tab", name="scratch")
        await expect(scratch_tab).to_contain_text("bo")
        await scratch_tab.click()
        await expect_screen_text(owner, "in-5")
        await expect(owner.locator(".xterm-rows")).not_to_contain_text(">>>")
        await click_button(owner, "Close")
        await click_button(owner, "Close terminal")
        await expect(scratch_tab).to_have_count(0)
        await expect_text(bo, "Nobody is driving", "#driver")


async def test_full_screen_program_of_the_ai_keeps_its_layout(room, model, owner):
    room.set_ai_mode(OWNER, "auto")
    command = r"printf '\e[?1049h\e[40;150Hcorner%s' 1; " + wait_for_file("leave")
    model.add_replies(make_shell_call(command + r"; printf '\e[?1049l'"), "DONE: drawn")
    await submit_task(owner, "draw a corner")
    last_row = owner.locator(".xterm-rows > div").nth(39)
    await expect(last_row).to_contain_text("corner1")
    assert (await last_row.text_content()).index("corner1") == 149
    await expect(last_row).to_be_in_viewport(ratio=1)
    await room.sandbox.exec("touch leave")
    await expect(find_card(owner, "draw a corner").locator(".badge")).to_be_visible()


async def test_hidden_terminal_follows_output_after_a_resize(browser, room, owner):
    link = await invite_granted_member(room, "eve")
    async with open_tab(browser, link, viewport=PHONE) as phone:
        await acquire_control(owner)
        await owner.keyboard.type("seq 6001 6100\n")
        await expect_screen_text(owner, "6099")
        await click_button(owner, "Release")
        await select_tab(owner, "Room")
        await acquire_control(phone)
        await wait_until(lambda: room.sandbox.terminal.size[1] < 60)
        await phone.keyboard.type("seq 7001 7005\n")
        await expect_screen_text(phone, "7004")
        await select_tab(owner, "Terminal")
        await expect_screen_text(owner, "7004")
        await phone.keyboard.type("seq 8001 8100\n")
        await expect_screen_text(owner, "8099")
        await owner.locator(".xterm-screen").hover()
        await owner.mouse.wheel(0, -300)
        await expect(owner.locator(".xterm-rows")).not_to_contain_text("8100")


async def test_revoking_the_owner_links_needs_confirmation(owner):
    await owner.locator("#message-input").fill("/uninvite owner")
    await owner.locator("#send").click()
    await expect_text(owner, "Revoke every link of the owner", "dialog.transient")
    await click_button(owner, "Cancel")
    await send_message(owner, "still signed in")
    await expect_text(owner, "still signed in")


async def test_second_tab_needs_no_link_and_resizes_only_when_used(room, owner):
    def get_column_count():
        return room.sandbox.terminal.size[1]

    await acquire_control(owner)
    await wait_until(lambda: get_column_count() != 160)
    column_count = get_column_count()
    for width in (1203, DESKTOP["width"]):
        await owner.set_viewport_size({**DESKTOP, "width": width})
        await wait_until(
            lambda is_narrow=width == 1203: (get_column_count() < column_count) == is_narrow
        )
        await owner.keyboard.type(f"clear; printf %-${{COLUMNS}}s {width} | sed 'y/ /=/'; echo\n")
        row = owner.locator(".xterm-rows > div", has_text=f"{width}==")
        await expect(row).to_have_text(str(width).ljust(get_column_count(), "="))
        await expect(row.locator("span").last).to_be_in_viewport(ratio=1)

    second = await owner.context.new_page()
    await second.set_viewport_size(PHONE)
    await second.goto(owner.url)
    await expect_screen_text(second, "1360==")
    await select_tab(second, "Chat")
    await send_message(second, "from the second tab")
    assert get_column_count() == column_count
    await select_tab(second, "Terminal")
    await second.locator("#screen").click()
    await wait_until(lambda: get_column_count() < column_count)
    await expect(owner.locator(".xterm-rows > div")).to_have_count(room.sandbox.terminal.size[0])
    await owner.keyboard.type("\n")
    await wait_until(lambda: get_column_count() == column_count)

    await select_tab(second, "Room")
    await click_button(second, "Sign out…")
    await click_button(second, "Sign out")
    await expect(owner.locator("#unauthorized")).to_be_visible()
    assert "token" not in await owner.evaluate("JSON.stringify([localStorage, sessionStorage])")


async def test_heartbeat_detects_a_stalled_connection(browser, room):
    is_stalled = False

    def relay_frames(socket):
        has_lost_frame = False

        def relay_frame(frame):
            # As with TCP, nothing arrives after a gap.
            nonlocal has_lost_frame
            has_lost_frame |= is_stalled
            if not has_lost_frame:
                socket.send(frame)

        socket.connect_to_server().on_message(relay_frame)

    async with open_tab(browser, "about:blank", viewport=PHONE) as page:
        await page.route_web_socket("**/api/socket", relay_frames)
        await page.clock.install()
        await page.goto(room.issue_owner_link())
        await expect_text(page, "owner", "#members")
        is_stalled = True
        await try_message(room, "sent during the stall")
        await page.clock.run_for(16_000)
        await expect(page.locator("#offline")).to_be_in_viewport(ratio=1)
        await assert_accessible(page)
        is_stalled = False
        await page.clock.run_for(16_000)
        await expect_text(page, "sent during the stall")
        await expect(page.locator("#offline")).to_be_hidden()


# Last, since every later page would have to render these messages.
async def test_long_lived_page_discards_old_messages_and_loads_them_again(room, owner):
    for number in range(650):
        room.event_log.record_event(Said(OWNER, f"bulk {number}"))
    await expect_text(owner, "bulk 649")
    messages = owner.locator(".message .prose", has_text="bulk ")
    assert await messages.count() < 650
    while await messages.first.text_content() != "bulk 0":
        previous_count = await messages.count()
        await click_button(owner, "Show earlier")
        await expect(messages).not_to_have_count(previous_count)
    assert await messages.all_text_contents() == [f"bulk {number}" for number in range(650)]
