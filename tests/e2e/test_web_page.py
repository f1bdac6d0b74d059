"""The page in real Chromium, against a real sandbox."""

import json
from pathlib import Path

import pytest
from playwright.async_api import expect

from codriver.bridge.adapters.web import frames
from codriver.bridge.harness.events import CallFinished
from codriver.bridge.room.events import InputEnded, Said
from codriver.bridge.room.permissions import OWNER
from codriver.bridge.views import audit_trail, event_view
from codriver.bridge.views.event_view import EventView
from codriver.bridge.views.text import format_entry
from tests.support import browser as browser_support
from tests.support import web_room
from tests.support.browser import (
    acquire_control,
    click_button,
    expect_screen_text,
    expect_text,
    find_card,
    invite_member,
    open_tab,
    select_tab,
    send_message,
)
from tests.support.process import remove_persistent_sandboxes
from tests.support.room import try_message
from tests.support.scripted import make_shell_call
from tests.support.waiting import wait_until
from tests.support.web import connect_member, serve_room

model, module_room, room = web_room.model, web_room.module_room, web_room.room
browser, owner = browser_support.browser, browser_support.owner


async def test_markup_and_escapes_stay_text(browser, room, model, owner):
    markup = "<img/src=x/onerror=alert(1)>"
    async with open_tab(browser, await invite_member(owner, markup)) as guest:
        await send_message(guest, f"{markup} \x1b[31m \u202eevil")
        await expect_text(owner, f"{markup} \\u{{1b}}[31m \\u{{202e}}evil")
    model.add_replies(
        [f"See {markup}", make_shell_call(f"echo '{markup}' | tee '<b>'")], f"DONE: {markup}"
    )
    await send_message(owner, f"/grant ai print {markup}")
    task = find_card(owner, "print <img")
    for selector in (".request", ".steps .prose", ".steps .output", ".verdict .prose"):
        await expect(task.locator(selector).first).to_contain_text(markup)
    await expect_text(owner, markup, "#members")
    await expect(task.locator(".changes code")).to_have_text("<b>")
    await expect(owner.locator("main img")).to_have_count(0)

    await click_button(owner, "Undo")
    await expect_text(owner, "restored files with undo")
    assert "<b>" not in (await room.sandbox.exec("ls")).output


async def test_only_the_driver_answers_terminal_queries_and_never_replayed_ones(
    browser, room, owner, monkeypatch
):
    queries = b"\x1b[6n\x1b[c\x1b]11;?\x07\x1bP$qm\x1b\\\x1b[?1$p\x1b]52;c;c3RvbGVu\x07"
    sent_keys, send_keys = [], room.sandbox.terminal.send_keys
    monkeypatch.setattr(
        room.sandbox.terminal, "send_keys", lambda keys: (sent_keys.append(keys), send_keys(keys))
    )
    clipboard = {"permissions": ["clipboard-read", "clipboard-write"]}
    async with open_tab(browser, await invite_member(owner, "watcher"), **clipboard) as watcher:
        await expect_text(watcher, "you · guest", "#members")
        await watcher.evaluate("navigator.clipboard.writeText('mine')")
        room.screen.append_output(queries + b"old\r\n")
        await expect_screen_text(owner, "old")
        await acquire_control(owner)
        await owner.reload()
        await expect_text(owner, "You have the keyboard", "#driver")
        await expect_screen_text(owner, "old")
        await watcher.locator("#screen").click()
        await watcher.keyboard.type("x")
        await owner.keyboard.type("echo $((40+2))nd\n")
        await expect_screen_text(watcher, "42nd")
        assert b"".join(sent_keys) == b"echo $((40+2))nd\r"
        assert await watcher.evaluate("navigator.clipboard.readText()") == "mine"

        await owner.keyboard.type(r"printf '\e[6n'; read -sd R; echo got$((1))reply" + "\n")
        await expect_screen_text(owner, "got1reply")
        assert b"".join(sent_keys).count(b"\x1b") == 1


async def test_a_password_reaches_only_the_command(room, model, owner):
    model.add_replies(
        make_shell_call("read -s -p 'Password: ' word; echo length ${#word}"), "DONE: length 14"
    )
    async with connect_member(await invite_member(owner, "bystander")) as other:
        await send_message(owner, "/grant ai log in")
        await expect(owner.locator("#input-prompt input[type=password]")).to_be_focused()
        await owner.keyboard.type("correct-horse9\n")
        await other.wait_for_event("task_ended")
        await other.wait_for_screen_text("length 14")
    files = (path for path in room.settings.home.glob("rooms/**/*") if path.is_file())
    observed_data = repr(
        (other.entries, other.screen, model.requests, [*map(Path.read_bytes, files)])
    )
    assert "correct-horse9" not in observed_data


def assert_not_stored(room, text):
    files = [path for path in room.settings.home.glob("rooms/**/*") if path.is_file()]
    assert files and not [path for path in files if text.encode() in path.read_bytes()]


async def test_password_field_takes_focus_from_a_draft_and_keeps_it(room, model, owner):
    command = (
        "until [ -e start ]; do sleep .05; done; rm start;"
        "read -sp 'Password: ' a; read -sp 'Passwort: ' b; echo lengths ${#a} ${#b}"
    )
    model.add_replies(make_shell_call(command), "DONE: lengths 10 11")
    await send_message(owner, "/grant ai log in twice")
    await owner.locator("#message-input").fill("my draft")
    await room.sandbox.exec("touch start")
    field = owner.locator("#input-prompt input[type=password]")
    await expect(field).to_be_focused()
    await owner.keyboard.type("first-pass\n")
    await expect(
        find_card(owner, "log in twice").get_by_text("waits for a password")
    ).to_have_count(2)
    await expect_text(owner, "waits for a password", "#input-prompt")
    await owner.keyboard.type("second-pass\n")
    await expect_screen_text(owner, "lengths 10 11")
    await expect_text(owner, "keys are discarded", "#input-prompt")
    await owner.keyboard.type("late\t-pass\n")
    await owner.keyboard.press("Escape")
    await expect(field).to_be_hidden()
    await owner.keyboard.press("Enter")
    await expect_text(owner, "my draft", ".message:last-child")
    assert_not_stored(room, "-pass")


@pytest.mark.parametrize("command", ["/release", "/revoke"])
async def test_keys_of_a_former_driver_are_discarded(browser, room, owner, command):
    name = f"driver-{command[1:]}"
    async with open_tab(browser, await invite_member(owner, name)) as driver:
        await send_message(owner, f"/grant {name}")
        await acquire_control(driver)
        await send_message(owner, command if command == "/release" else f"/revoke {name}")
        await expect_text(driver, "Nobody is driving", "#driver")
        await driver.keyboard.type("late-keys\n\t\tlate-keys\n")
        await expect(driver.locator("#screen textarea")).to_be_focused()
        await send_message(driver, f"{name} is back")
        assert_not_stored(room, "late-keys")
        await expect_text(driver, f"owner took the keyboard from {name}")


@pytest.mark.parametrize(
    ("members", "argument"),
    [(["aide"], "ai"), (["dev", "devops"], "dev"), (["Änne", "Ännes"], "änne")],
)
async def test_enter_sends_an_argument_as_typed(room, owner, members, argument):
    for name in members:
        await invite_member(owner, name)
    await expect_text(owner, members[-1], "#members")
    await owner.locator("#message-input").press_sequentially(f"/revoke {argument}")
    await expect_text(owner, members[-1], "#completions")
    async with owner.expect_request("**/api/say*") as request:
        await owner.keyboard.press("Enter")
    assert (await request.value).post_data_json == {"text": f"/revoke {argument}"}


async def test_secret_typed_ahead_of_the_reply_is_masked(room, owner):
    await owner.locator("#message-input").fill("/secret API_TOKEN")
    await owner.keyboard.type("\ntoken-value-1\n")
    await expect_text(owner, "set the secret API_TOKEN")
    await expect(owner.locator("#masked")).to_be_hidden()
    assert (await room.sandbox.run("echo ${#API_TOKEN}")).output.strip() == "13"

    await owner.locator("#message-input").fill("/secret not a name")
    await owner.keyboard.type("\ntoken-value-2\n")
    await expect(owner.locator("#masked [role=alert]")).not_to_be_empty()
    await click_button(owner, "Cancel")
    await send_message(owner, "/secret remove API_TOKEN")
    await expect_text(owner, "removed the secret API_TOKEN")
    assert_not_stored(room, "token-value")


async def test_redaction_clears_open_pages(browser, room, owner):
    async with open_tab(browser, await invite_member(owner, "reader")) as reader:
        await send_message(owner, "it is leaked-text, sorry")
        await room.sandbox.run("echo leaked-text")
        await expect_text(reader, "leaked-text")
        await expect_screen_text(reader, "leaked-text")
        await send_message(owner, "/redact")
        await owner.keyboard.type("leaked-text\n")
        await expect_text(reader, "owner removed a text")
        await expect_text(reader, ", sorry")
        await room.sandbox.run("echo after-$((1+1))")
        await expect_screen_text(reader, "after-2")
        assert "leaked-text" not in await reader.content()


async def test_rejected_call_is_not_shown_as_run(room, model, owner):
    model.add_replies(make_shell_call("rm -rf a"), "I cannot go on.")
    await send_message(owner, "/grant ai ask clean up")
    await click_button(owner, "Reject")
    task = find_card(owner, "clean up")
    await expect(task.locator(".steps .status").first).to_have_text("Rejected; did not run")
    await send_message(owner, "/stop")
    await expect(task.locator(".evidence")).to_contain_text("0 calls")


async def test_output_download_and_undo_from_a_card(room, model, owner):
    model.add_replies(make_shell_call("seq 1 50000 | tee numbers"), "DONE: 50000")
    await send_message(owner, "/grant ai count far")
    task = find_card(owner, "count far")
    await expect(task.locator(".badge")).to_be_visible()
    await task.locator(".steps .step summary").click()
    async with owner.expect_download() as download:
        await click_button(task, "Download the whole output")
    lines = Path(await (await download.value).path()).read_text().split()
    assert lines == [str(number) for number in range(1, 50001)]

    entries = reversed(room.read_history(None, 50))
    entry = next(entry for entry in entries if isinstance(entry.event, CallFinished))
    async with connect_member(await invite_member(owner, "downloader")) as guest:

        async def get_status_code(seq):
            return (await guest.http.get("api/output", params={"seq": seq})).status_code

        assert await get_status_code(entry.seq) == 403
        await send_message(owner, "/grant downloader")
        assert [await get_status_code(seq) for seq in (0, 1, 10**30)] == [400, 404, 404]
        await room.sandbox.exec(f"rm {entry.event.step.output_path}")
        assert await get_status_code(entry.seq) == 410

    await task.get_by_role("button", name="Undo to before").click()
    await expect_text(owner, "Later tasks are reverted too", "dialog.transient")
    assert (await room.sandbox.exec("test -e numbers")).exit_code == 0
    await click_button(owner, "Restore")
    await expect(owner.get_by_role("button", name="Redo", exact=True)).to_be_visible()
    assert (await room.sandbox.exec("test -e numbers")).exit_code == 1
    await click_button(owner, "Redo")
    await expect_text(owner, "restored files with redo")
    assert (await room.sandbox.exec("test -e numbers")).exit_code == 0


async def test_one_view_appears_in_chat_page_and_report(room, owner, monkeypatch):
    view = EventView(OWNER, "archived", "the notes")
    for module in (event_view, audit_trail, frames):
        monkeypatch.setattr(module, "build_event_view", lambda *_: view)
    # No renderer has a case for this event type.
    room.event_log.record_event(InputEnded())
    await expect_text(owner, "owner archived the notes")
    assert format_entry(room.read_history(None, 1)[0]) == "owner archived the notes."
    assert "`owner` archived `the notes`" in await room.build_report(OWNER, "md")


@pytest.mark.parametrize("asset", ["feed.js", "page.css"])
async def test_page_reloads_after_an_aborted_asset(browser, room, asset):
    async with open_tab(browser, "about:blank") as page:
        await page.route(f"**/{asset}", lambda route: route.abort(), times=1)
        await page.goto(room.issue_owner_link())
        await page.wait_for_function("() => sessionStorage.retryCount === '0'")
        await expect_text(page, "owner", "#members")


async def test_completion_and_panes_at_phone_width(browser, room):
    async with open_tab(
        browser, room.issue_owner_link(), viewport={"width": 360, "height": 700}
    ) as page:
        await expect_text(page, "The room is open")
        await page.locator("#message-input").press_sequentially("/gra")
        await page.keyboard.press("Tab")
        await page.keyboard.press("Tab")
        await expect(page.locator("#message-input")).to_have_value("/grant ai")
        await send_message(page, "wide" * 100)
        await expect_text(page, "widewide")
        for pane, selector in (
            ("Terminal", "#screen"),
            ("Room", "#members"),
            ("Chat", "#message-input"),
        ):
            await page.get_by_role("tab", name=pane).click()
            await expect(page.locator(selector)).to_be_in_viewport()
            assert await page.evaluate("document.documentElement.scrollWidth") == 360


async def test_feed_auto_scrolls_until_the_user_scrolls_up(room, owner):
    def record_messages(word):
        for number in range(40):
            room.event_log.record_event(Said(OWNER, f"{word} {number}"))

    record_messages("early")
    await expect(owner.get_by_text("early 39")).to_be_in_viewport()
    # The browser scrolls up when elements are replaced, as happens when a card updates.
    await owner.evaluate("""() => {
        const feed = document.querySelector("#feed");
        const elements = [...feed.children].slice(-10);
        elements.forEach((selector) => selector.remove());
        feed.offsetHeight;
        feed.append(...elements.slice(0, 5));
    }""")
    record_messages("middle")
    await expect(owner.get_by_text("middle 39")).to_be_in_viewport()
    await owner.locator("#scroller").press("Home")
    await expect(owner.locator("#scroll-to-latest")).to_be_visible()
    record_messages("late")
    await expect(owner.get_by_text("late 39")).to_be_attached()
    await expect(owner.get_by_text("late 39")).not_to_be_in_viewport()


async def test_a_card_whose_start_is_on_an_older_page(browser, room, model):
    model.add_replies(make_shell_call("true"))
    await try_message(room, "/grant ai ask an old request")
    await wait_until(lambda: room.state.approval)
    for number in range(250):
        room.event_log.record_event(Said(OWNER, f"line {number}"))
    await try_message(room, "/stop")
    async with open_tab(browser, room.issue_owner_link()) as page:
        await expect(find_card(page, "an old request").locator(".badge")).to_contain_text("Stopped")
        await expect(find_card(page, "an old request").locator(".annotation")).to_have_count(1)
        await click_button(page, "Show earlier")
        await expect(find_card(page, "an old request").locator(".annotation")).to_have_count(1)
        lines = await page.locator(".message .prose", has_text="line ").all_inner_texts()
        assert lines == [f"line {number}" for number in range(250)]


async def test_open_page_reconnects_after_a_restart(browser, model, image, tmp_path):
    try:
        async with open_tab(browser, "about:blank") as page:
            async with serve_room(tmp_path, model, image) as room:
                port = int(room.base_url.split(":")[2].strip("/"))
                async with connect_member(room.issue_owner_link()) as owner:
                    await page.goto(await owner.invite_member("bo"))
                    await expect(page.locator("#welcome")).to_contain_text("Ask it a question")
                    await expect(page.locator("#welcome")).to_be_visible()
                    await owner.send_message("/grant bo")
                await send_message(page, "before")
                await room.sandbox.run("echo still here > kept; echo old-$((1+1))")
                await expect_screen_text(page, "old-2")
                await send_message(page, "/drive side")
                await expect_text(page, "You have the keyboard", "#driver")
                await page.keyboard.type("echo side-$((1+2))\n")
                await expect_screen_text(page, "side-3")
            await expect(page.locator("#offline")).to_be_visible()
            async with serve_room(tmp_path, model, image, port=port):
                await expect(page.locator("#offline")).to_be_hidden()
                await send_message(page, "after")
                await expect(page.locator(".message .prose")).to_have_text(["before", "after"])
                await expect_screen_text(page, "side-3")
                await page.reload()
                await expect_screen_text(page, "side-3")
                await page.get_by_role("tab", name="main").click()
                await expect_screen_text(page, "old-2")
                await acquire_control(page)
                await page.keyboard.type("rev kept\n")
                await expect_screen_text(page, "ereh llits")
    finally:
        remove_persistent_sandboxes(tmp_path)


# Last, since every later page would have to replay the flood from `yes`.
async def test_two_members_from_invitation_to_reload(browser, room, model, owner):
    async with open_tab(browser, await invite_member(owner, "ann")) as ann:
        assert "#" not in ann.url and not await ann.context.cookies()
        await expect_text(ann, "you · guest", "#members")
        await expect(ann.locator("#terminal-actions button, #ai button:enabled")).to_have_count(0)
        await send_message(ann, "/drive")
        await expect_text(ann, "only the owner and granted members")

        await select_tab(owner, "Room")
        await click_button(owner.locator("#members li", has_text="ann"), "Grant")
        await select_tab(owner, "Terminal")
        await click_button(owner, "Ask first")
        await expect_text(ann, "It asks before each command")
        model.add_replies(
            make_shell_call("echo $((6*7))live; until [ -e go ]; do sleep .05; done"),
            make_shell_call("cat note"),
        )
        model.add_replies("DONE: by hand")
        await send_message(ann, "/ai !read the note\ncheck: test -s note")
        await expect_text(ann, "The owner decides", "#task-bar")
        await click_button(owner, "Approve")
        await expect_text(ann, "42live", ".step.streaming .output")
        await ann.reload()
        await expect_text(ann, "42live", ".step.streaming .output")
        await expect_text(ann, "step 1/50", ".card .state.busy")
        await expect_screen_text(ann, "42live")
        await room.sandbox.exec("touch go")

        await expect_text(owner, "cat note", "#task-bar")
        await acquire_control(ann)
        await ann.keyboard.type("echo by hand > note; stty size\n")
        await expect_text(owner, "stty size")
        await expect_screen_text(owner, "{} {}".format(*room.sandbox.terminal.size))
        size = room.sandbox.terminal.size
        await ann.set_viewport_size({"width": 1100, "height": 600})
        await wait_until(lambda: room.sandbox.terminal.size != size)
        await ann.keyboard.type("vi note\n")
        await expect_screen_text(owner, '"note"')
        await ann.keyboard.type("A, in vi")
        await ann.keyboard.press("Escape")
        await ann.keyboard.type(":wq\n")
        await expect_text(owner, "ann ran$ vi note")
        assert await room.sandbox.read_file("/workspace/note") == "by hand, in vi\n"
        await ann.keyboard.type("top\n")
        await expect_screen_text(owner, "load average")
        await ann.keyboard.press("Control+c")
        await expect_text(owner, "ann ran$ top")
        await click_button(ann, "Release")
        await expect_text(owner, "released the keyboard")
        await click_button(owner, "Approve")
        await expect(find_card(ann, "read the note").locator(".badge")).to_contain_text("Verified")
        assert "echo by hand > note" in json.dumps(model.requests[-1])
        await find_card(ann, "read the note").get_by_text("Evidence").click()
        await expect(ann.locator(".evidence .step", has_text="test -s note")).to_be_visible()

        model.add_replies(make_shell_call("touch rejected"), make_shell_call("yes"))
        await send_message(ann, "/ai !flood")
        await click_button(owner, "Reject")
        await expect_text(owner, "yes", "#task-bar")
        await click_button(owner, "Approve")
        await expect_text(ann, "y\ny", ".step.streaming .output")
        await click_button(ann, "Stop")
        await expect(find_card(owner, "flood").locator(".badge")).to_contain_text("Stopped")
        assert "rejected" not in (await room.sandbox.exec("ls")).output

        await ann.reload()
        own_cards = ann.locator(".card", has=ann.locator(".header", has_text="ann"))
        await expect(own_cards.locator(".badge")).to_have_text(["✓✓Verified", "■Stopped"])
        await expect_text(ann, "you · granted", "#members")
        await expect_screen_text(ann, "yyy")

        await send_message(owner, "/uninvite ann")
        await expect_text(ann, "revoked", "#unauthorized")
        await expect(ann.locator("#feed")).to_have_count(0)
