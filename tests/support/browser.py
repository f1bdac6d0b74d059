"""Helpers that drive the page in Chromium."""

import shutil
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from playwright.async_api import async_playwright, expect

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
AXE_PATH = Path(__file__).with_name("vendor") / "axe.min.js"
FIND_VIOLATIONS = """async () => {
    const found = [];
    for (const theme of ["light", "dark"]) {
        document.documentElement.dataset.theme = theme;
        // Only colours differ between the themes.
        const options = theme === "dark" ? { runOnly: ["color-contrast"] } : {};
        const { violations } = await axe.run({ ...options, resultTypes: ["violations"] });
        for (const { id, impact, nodes } of violations)
            if (impact === "serious" || impact === "critical")
                found.push(...nodes.map((node) => [theme, id, node.html, node.failureSummary]));
    }
    delete document.documentElement.dataset.theme;
    return found;
}"""
DESKTOP, PHONE = {"width": 1360, "height": 820}, {"width": 360, "height": 700}
expect.set_options(timeout=45_000)


@asynccontextmanager
async def launch_chromium():
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    assert executable, "these tests need chromium on the PATH"
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=executable, args=FLAGS)
        yield browser
        await browser.close()


@asynccontextmanager
async def open_tab(browser, link, **options):
    """Open `link`, and fail on any script error or Content Security Policy violation."""
    options.setdefault("viewport", DESKTOP)
    async with await browser.new_context(**options) as context:
        page, errors = await context.new_page(), []
        page.set_default_timeout(45_000)
        page.on("pageerror", lambda error: errors.append(error.stack))
        page.on("console", lambda log: "Content Security" in log.text and errors.append(log.text))
        await page.goto(link)
        try:
            yield page
        finally:
            assert not errors, errors


async def send_message(page, text):
    await page.locator("#message-input").fill(text)
    async with page.expect_response("**/api/say*"):
        await page.locator("#send").click()


async def click_button(page, label):
    await page.get_by_role("button", name=label, exact=True).click()


async def select_tab(page, label):
    await page.locator("#tabs").get_by_role("tab", name=label).click()


async def assert_accessible(page):
    """Fail on a serious or critical axe-core violation in either theme, or horizontal overflow."""
    if not await page.evaluate("'axe' in globalThis"):
        await page.evaluate(AXE_PATH.read_text())
    violations = await page.evaluate(FIND_VIOLATIONS)
    assert not violations, "\n".join(map(str, violations))
    assert await page.evaluate("document.documentElement.scrollWidth <= innerWidth")


async def expect_text(page, text, selector="#feed"):
    await expect(page.locator(selector)).to_contain_text(text)


async def expect_screen_text(page, text):
    await expect_text(page, text, ".xterm-rows")


async def invite_member(owner, name):
    await send_message(owner, f"/invite {name}")
    await expect_text(owner, f"Send this link to {name}")
    return await owner.locator(".reply pre").last.inner_text()


def find_card(page, text):
    return page.locator(".card", has=page.locator(".request", has_text=text))


async def acquire_control(page):
    await select_tab(page, "Terminal")
    await click_button(page, "Drive")
    await expect_text(page, "You have the keyboard", "#driver")


@pytest.fixture(scope="module")
async def browser():
    async with launch_chromium() as instance:
        yield instance


@pytest.fixture
async def owner(browser, room):
    async with open_tab(browser, room.issue_owner_link()) as page:
        await expect_text(page, "owner", "#members")
        yield page
