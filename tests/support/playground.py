"""Drives the playground in a browser. Importing this skips the module where Playwright is missing."""

import struct

import pytest

playwright = pytest.importorskip("playwright.async_api")
expect = playwright.expect
expect.set_options(timeout=30_000)

LAPTOP, PHONE = {"width": 1280, "height": 720}, {"width": 360, "height": 640}


async def run(page, prompt, **fields):
    """Returns the body that the page sent."""
    await page.fill("#prompt", prompt)
    for name, value in fields.items():
        await page.fill(f"[name={name}], #{name}", value)
    async with page.expect_request("**/completions") as sent:
        await page.press("#prompt", "Control+Enter")
    await expect(page.locator("#run")).to_be_enabled()
    return (await sent.value).post_data_json


async def facts(page):
    return dict(zip(*[await page.locator(tag).all_text_contents() for tag in ("dt", "dd")], strict=True))


def bitmap(width, height):
    header = struct.pack("<2sI4xIIiiHH24x", b"BM", 54 + width * height * 4, 54, 40, width, height, 1, 32)
    return {"name": "a.bmp", "mimeType": "image/bmp", "buffer": header + b"\xff" * (width * height * 4)}
