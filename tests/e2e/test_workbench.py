"""Findings, files, diffs, the timeline and search in Chromium, with two members and real podman."""

import json
import shlex
import zipfile
from pathlib import Path

import pytest
from playwright.async_api import expect

from codriver.bridge.room.event_store import verify_log
from codriver.bridge.room.permissions import OWNER
from tests.support import web_room
from tests.support.browser import (
    PHONE,
    assert_accessible,
    click_button,
    expect_text,
    launch_chromium,
    open_tab,
    select_tab,
)
from tests.support.findings import build_host_xml, build_scan_xml, make_finding_call
from tests.support.process import codriver, remove_persistent_sandboxes
from tests.support.room import send_message, try_message
from tests.support.scripted import make_shell_call
from tests.support.web import connect_member, serve_room

model, module_room, room = web_room.model, web_room.module_room, web_room.room
MARKUP = "<img src=x onerror=alert(1)>"
SECRET = "hunter2-hunter2"


@pytest.fixture(scope="module")
async def browser():
    async with launch_chromium() as instance:
        yield instance


@pytest.fixture(scope="module")
async def owner(browser, module_room):
    await module_room.secrets.set_secret(OWNER, "KEY", SECRET)
    async with open_tab(browser, module_room.issue_owner_link()) as page:
        yield page


@pytest.fixture(scope="module")
async def phone(browser, module_room):
    link = module_room.invite_member(OWNER, "dana")
    async with open_tab(browser, link, viewport=PHONE) as page:
        await send_message(module_room, "/grant dana")
        yield page


async def run_task(room, model, text, *calls):
    model.add_replies(*calls, "DONE: finished")
    await send_message(room, f"/grant ai {text}")
    await room.wait_until_idle()
    return room.state.last_task_id


async def download_file(page, label):
    async with page.expect_download() as download:
        await click_button(page, label)
    return Path(await (await download.value).path())


async def check_pages(*pages):
    for page in pages:
        await expect(page.locator("[onerror]")).to_have_count(0)
        await assert_accessible(page)


async def test_findings_go_from_a_task_to_the_client_report(browser, room, model, owner, phone):
    scan = build_scan_xml(build_host_xml("10.0.0.1", {21: f"{MARKUP} | {SECRET}", 80: "nginx"}))
    await room.sandbox.write_file("/workspace/scan.xml", scan)
    text = f"{MARKUP} [a](b) {SECRET}"
    await run_task(
        room,
        model,
        "look at the FTP server",
        make_shell_call(f"echo '230 Login successful {MARKUP}'"),
        make_finding_call(f"Anonymous FTP {MARKUP}", [1], target=text, description=f"# {text}"),
        make_finding_call("False alarm", [1]),
    )
    for page in (owner, phone):
        await select_tab(page, "Findings")
        await expect_text(page, f"{MARKUP} | [secret KEY]", ".hosts")
    first = phone.locator(".finding", has_text="Anonymous FTP")
    await first.locator("summary").click()
    await expect(first.locator("pre")).to_have_text(f"230 Login successful {MARKUP}")
    await first.get_by_role("button", name="Accept").click()
    await expect_text(owner, "accepted by dana", ".findings")
    await send_message(room, "/finding dismiss 2")

    await click_button(owner, "Add finding")
    await owner.get_by_label("Title").fill("Weak password")
    await owner.locator("dialog").get_by_label("Target").fill("10.0.0.1:21")
    await click_button(owner, "Save")
    await expect_text(owner, "needs evidence", "dialog.finding-editor")
    await owner.locator("dialog .hit", has_text="Login successful").click()
    await check_pages(owner)
    await click_button(owner, "Save")
    added = phone.locator(".finding", has_text="Weak password")
    await added.get_by_role("button", name="Edit").click()
    await phone.get_by_label("Severity").select_option("critical")
    await click_button(phone, "Save")
    await expect(added.locator(".severity")).to_have_text("critical")
    await expect(phone.locator("#findings-tab .tab-badge")).to_have_text("1")
    assert await phone.locator("#tabs").evaluate("tabs => tabs.scrollWidth <= tabs.clientWidth")
    await click_button(phone, "Client report")
    await expect_text(phone, "omits 1 finding awaiting review", "dialog.transient")
    await click_button(phone, "Cancel")
    await send_message(room, "/finding accept 3")
    await check_pages(owner, phone)
    assert (await send_message(room, "/findings")).text.startswith("Finding 3 (critical, accepted)")
    await first.locator(".cited-step button").click()
    await expect(phone.locator("#feed").get_by_text("230 Login").last).to_be_in_viewport()
    await phone.get_by_role("button", name="Cite in a finding").first.click()
    await expect_text(phone, "230 Login", ".cited-steps")
    await check_pages(phone)
    await click_button(phone, "Cancel")

    html = (await download_file(owner, "Client report")).read_text()
    async with open_tab(browser, "about:blank") as report:
        await report.set_content(html)
        titles = ["Critical3. Weak password", f"High1. Anonymous FTP {MARKUP}"]
        await expect(report.locator("h3")).to_have_text(titles)
        await expect_text(report, f"230 Login successful {MARKUP}", "#finding-1")
        await check_pages(report)
    markdown = await room.workbench.build_client_report(OWNER, "md")
    assert r"\# \<img src=x onerror=alert(1)\> \[a\](b) \[secret KEY\]" in markdown
    assert r"| svc | \<img src=x onerror=alert(1)\> \| \[secret KEY\] |" in markdown
    assert SECRET not in html + markdown and "False alarm" not in html + markdown


async def test_files_are_browsed_uploaded_and_downloaded(room, owner, phone, tmp_path):
    (tmp_path / "loot/deep").mkdir(parents=True)
    (tmp_path / "loot/deep/data.bin").write_bytes(bytes(range(256)))
    (tmp_path / f"loot/{MARKUP}").write_text(f"{MARKUP} {SECRET}")
    await owner.screenshot(path=tmp_path / "loot/screen.png")
    for page in (owner, phone):
        await select_tab(page, "Files")
    await owner.locator("[webkitdirectory]").set_input_files(tmp_path / "loot")
    await click_button(phone, "loot/")
    await click_button(phone, MARKUP)
    await expect_text(phone, f"{MARKUP} [secret KEY]", "pre.preview")
    assert (await download_file(phone, "Download")).read_text() == f"{MARKUP} [secret KEY]"
    await owner.locator("[webkitdirectory]").set_input_files(tmp_path / "loot")
    await expect_text(owner, "exists already", "#toast")
    await owner.locator("#toast button").click()

    await room.sandbox.exec("ln -s /etc loot/etc")
    await click_button(owner, "loot/")
    archive = zipfile.ZipFile(await download_file(owner, "Download"))
    assert archive.read("loot/deep/data.bin") == bytes(range(256))
    assert archive.read(f"loot/{MARKUP}").decode() == f"{MARKUP} [secret KEY]"
    assert archive.read("loot/etc") == b"/etc"
    await check_pages(owner, phone)
    await click_button(owner, "etc/")
    await expect_text(owner, "/workspace only", ".file-content")
    await click_button(owner, "loot")
    await click_button(owner, "screen.png")
    await expect(owner.locator("canvas.preview")).to_have_attribute("width", "1360")


async def test_diffs_search_and_going_back(room, model, owner, phone):
    await room.sandbox.exec("echo old > kept.txt; echo bye > gone.txt")
    command = f"echo {shlex.quote(MARKUP)} $KEY > kept.txt; rm gone.txt; echo new > new.txt"
    task_id = await run_task(room, model, "edit files", make_shell_call(command))
    await run_task(room, model, "count", make_shell_call("seq 4240 4243 | tee -a /etc/issue"))
    await select_tab(phone, "Chat")
    for page in (owner, phone):
        changes = page.locator(f"#task-{task_id} .changes")
        await expect(changes).to_contain_text("1 added, 1 changed, 1 deleted")
        await changes.get_by_text("kept.txt").click()
        lines = ["@@ -1,1 +1,1 @@", "-old", f"+{MARKUP} [secret KEY]"]
        await expect(changes.locator(".diff-lines div")).to_have_text(lines)
    assert "deleted /workspace/gone.txt" in (await send_message(room, f"/diff {task_id}")).text
    assert "│  Debian" in (text := (await send_message(room, "/diff")).text) and "+4243" in text

    await select_tab(phone, "Search")
    await phone.get_by_label("Search the history").fill("4242")
    await expect(phone.locator("#search-panel mark")).to_have_text("4242")
    await select_tab(owner, "Timeline")
    await expect_text(owner, "edit files", ".timeline")
    await check_pages(owner, phone)
    await room.sandbox.exec("touch ~/.lesshst; mkdir -p ~/.local/state; touch ~/.local/state/x")
    await click_button(owner, f"Go back to before task {task_id}")
    await owner.locator("dialog").get_by_role("button", name="Restore").click()
    await expect_text(owner, f"undo task {task_id}", ".timeline")
    assert (await room.sandbox.exec("cat kept.txt gone.txt")).output.split() == ["old", "bye"]


async def test_a_continued_task_lists_the_changes_of_each_run(room, model, owner):
    task_id = await run_task(room, model, "write twice", make_shell_call("touch first-run"))
    card = owner.locator(f"#task-{task_id}")
    await expect(card.locator(".change code")).to_have_text(["first-run"])
    model.add_replies(make_shell_call("touch second-run"), "DONE: finished")
    await click_button(card, "Continue…")
    await click_button(card, "Continue")
    await expect(card.locator(".change code")).to_have_text(["first-run", "second-run"])


async def test_a_guest_reads_findings_but_no_file_and_decides_nothing(room):
    async with connect_member(room.invite_member(OWNER, "guest"), watch=False) as guest:
        for path in ("findings", "hosts", "search?q=a", "changes?task=1"):
            assert (await guest.http.get(f"api/{path}")).status_code == 200
        for path in ("files", "preview", "directory", "diff", "timeline", "client-report"):
            assert (await guest.http.get(f"api/{path}?path=.&task=1")).status_code == 403
        body = {"title": "t", "severity": "low", "target": "t", "evidence": [1], "revision": 1}
        for path in ("findings", "findings/1", "findings/1/decision"):
            response = await guest.http.post(f"api/{path}", json=body | {"status": "accepted"})
            assert response.status_code == 403 and "only the owner" in response.text
        assert (await guest.http.put("api/directory?path=x", content="[]")).status_code == 403
        await send_message(room, "/grant guest")
        assert "not a step" in (await guest.http.post("api/findings", json=body)).text
    assert (await try_message(room, "/finding accept 99")).refused


async def test_the_report_needs_no_server_and_no_sandbox(tmp_path, model, image):
    try:
        async with serve_room(tmp_path, model, image) as room:
            scan = make_shell_call(
                "python3 -m http.server 8000 &>/dev/null & "
                "until curl -s -o /dev/null 127.0.0.1:8000; do sleep .1; done; "
                "nmap -n -sT -Pn -p 8000,8001 -oX scan.xml 127.0.0.1"
            )
            await run_task(room, model, "scan", scan, make_finding_call("Open port", [1]))
            await send_message(room, "/finding accept 1")
    finally:
        remove_persistent_sandboxes(tmp_path)
    report = json.loads(codriver("report", "--findings", "--format", "json", home=tmp_path).stdout)
    assert "8000/tcp open" in report["findings"][0]["evidence"][0]["output"]
    (host,) = report["host_table"]["hosts"]
    assert (host["address"], [it["port"] for it in host["services"]]) == ("127.0.0.1", [8000])
    assert report["integrity"]["last_hash"] == verify_log(tmp_path, "main").last_hash
