"""The Fleet tab in headless Chromium, against the real admin routes."""

import time

from msgspec.structs import replace

from stopline.deployments.fleet.scaling.scaler import Decision
from tests.support.fleet_state import make_group, make_state, serving_admin
from tests.support.playground import PHONE, expect

MARKUP = "<img src=x onerror=alert(1)>"


async def test_it_follows_the_groups_and_shows_latency_against_the_target(visit):
    async with serving_admin(make_state(model="chat", token_target_s=0.02), api_key="key") as server:
        server.groups.append(
            make_group("g1", "chat", running=12, kv_use=0.5, hit_rate=0.25, adapters=[MARKUP])
        )
        server.decisions["chat"] = Decision(1, "from 0 to 1: a request waits", time.time())
        server.latencies["chat"] = {"token_s": {"count": 9, "p50": 0.012, "p90": 0.025, "p99": 0.03}}
        page = await visit(server)
        await page.get_by_role("link", name="Fleet").click()
        await expect(page.locator("#fleet-error")).to_contain_text("needs an API key")
        await page.fill("#key", "key")
        await page.press("#key", "Enter")
        cells = ["g1", "10.0.0.7", "serving", "mixed", "fp_3c1d9a0be47f5521", "12", "0", "50%", "25%", MARKUP]
        await expect(page.locator("td")).to_have_text(cells)
        await expect(page.locator("figure.over figcaption > *")).to_have_text(
            ["Later tokens", "p50 12 ms", "p90 25 ms", "over its target 20 ms"]
        )
        await expect(page.locator(".model-notes")).to_contain_text("a request waits")

        await page.get_by_text("Settings in force").click()
        server.groups[0] = replace(server.groups[0], state="draining")
        await expect(page.locator("td .badge")).to_have_text("draining")
        await expect(page.locator(".given", has_text="token_target_s")).to_be_visible()
        await page.set_viewport_size(PHONE)
        assert await page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]

        await page.get_by_role("link", name="Playground").click()
        await expect(page.locator("#prompt")).to_be_visible()
        assert not server.service.services[0].requests, "Enter in the key's field ran nothing"
