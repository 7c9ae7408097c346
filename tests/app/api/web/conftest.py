import shutil

import pytest

from stopline.app.api.web.routes import routes
from tests.support.api import serving

CLIPBOARD = ["clipboard-read", "clipboard-write"]
# The first has no windows to draw, and so takes a fraction of the CPU.
BROWSERS = ["chromium-headless-shell", "chromium", "google-chrome"]


@pytest.fixture(scope="module")
async def browser():
    from tests.support.playground import playwright

    async with playwright.async_playwright() as driver:
        path = next(filter(None, map(shutil.which, [*BROWSERS, driver.chromium.executable_path])), None)
        if not path:
            pytest.skip("needs Chromium: put it on PATH, or run `playwright install chromium`")
        yield await driver.chromium.launch(executable_path=path, args=["--disable-gpu"])


@pytest.fixture(scope="module")
async def server(api):
    async with serving(api.service, extra_routes=routes()) as server:
        yield server


@pytest.fixture
async def visit(browser):
    """Opens the page. A script error, a breach of the policy or a request elsewhere fails the test."""
    from tests.support.playground import LAPTOP

    faults = []
    async with await browser.new_context(permissions=CLIPBOARD, viewport=LAPTOP) as context:

        async def visit(server, mode=None):
            page = await context.new_page()
            page.on("pageerror", lambda error: faults.append(error))
            page.on("dialog", lambda dialog: dialog.type == "beforeunload" or faults.append(dialog))
            page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line))
            page.on("request", lambda request: request.url.startswith(server.url) or faults.append(request))
            await page.goto(server.url)
            if mode:
                await page.get_by_role("radiogroup").get_by_text(mode).click()
            return page

        yield visit
    assert faults == []
