"""The playground in headless Chromium, against the real API and pipeline in this process."""

import asyncio
import base64
import json
import os
import re
from io import BytesIO

from PIL import Image

from stopline.app.api.web.routes import routes
from stopline.deployments.messages import Delta
from stopline.deployments.messages.errors import ServingError
from tests.support.api import HANG, WEATHER, ScriptedService, serving
from tests.support.playground import LAPTOP, PHONE, bitmap, expect, facts, run
from tests.support.waiting import eventually

MARKUP = "<img src=x onerror=alert(1)></textarea><script>alert(2)</script>"


async def test_it_shows_why_an_answer_stopped(visit, server):
    page = await visit(server)
    await expect(page.locator("#model")).to_have_text("reciter")
    await run(page, "1", stop="ch o")
    assert await page.text_content("#answer") == " Oaks have a bran"
    assert await page.text_content("#summary") == 'Token 5 completed the stop string "ch o".'
    shown = await facts(page)
    assert (shown["Finish reason"], shown["Matched"], shown["Cut"]) == ("stop", '"ch o"', '"ch or"')
    assert shown["Total"].endswith("s")
    assert await page.locator("#tokens bdi").all_text_contents() == ["·Oaks", "·have", "·a", "·branch", "·or"]
    assert await page.locator("#tokens del").all_text_contents() == ["ch", "·or"]
    assert await page.text_content("#tokens .line + del") == "ch"
    assert await page.locator("#prompt-tokens .token > *").all_text_contents() == [
        "<s>",
        "1",
        *await space_and_one(server),
    ]

    await run(page, "5", stop="🐈 p")
    cut = await page.locator("#tokens del").all_text_contents()
    assert cut == ["\\xf0", "\\x9f", "\\x90", "\\x88", "<|aside|>", "·purrs"]
    await run(page, "2", stop="\\n")
    assert await page.locator("#tokens del").all_text_contents() == ["↵"]

    await page.set_viewport_size({"width": 340, "height": 700})
    assert await page.evaluate("document.documentElement.scrollWidth") == 340


async def space_and_one(server):
    ids = (await server.http.post("/tokenize", json={"prompt": "1"})).json()["tokens"]
    return ["·", str(ids[1]), "1", str(ids[2])]


async def test_settings_and_criteria_are_sent_and_refusals_shown(visit, server):
    page = await visit(server)
    await page.check("#json")
    sent = await run(page, "8", top_k=" 5 ", stop_token_ids="[7, 8]", stop_regex="\\d{9}", deadline="60")
    assert (sent["top_k"], sent["stop_token_ids"], sent["stop_regex"]) == (5, [7, 8], ["\\d{9}"])
    assert sent["stop_criteria"] == [{"type": "json"}, {"type": "deadline", "seconds": 60}]
    assert await page.text_content("#answer") == ' {"a":[1]}'

    await run(page, "8", temperature="9")
    await expect(page.get_by_role("alert")).to_contain_text("The server refused Temperature")
    await expect(page.get_by_label("Temperature")).to_have_attribute("aria-invalid", "true")
    await page.fill("[name=seed]", "abc")
    await page.click("#run")
    await expect(page.get_by_role("alert")).to_have_text('Seed: "abc" is not a number.')


async def test_chat_keeps_its_history_and_text_stays_text(visit, server):
    page = await visit(server, "Chat")
    await expect(page.locator("#thought")).to_be_hidden()
    await run(page, f"{MARKUP}7", system="Be brief")
    assert (await page.text_content("#reasoning"), await page.text_content("#answer")) == (
        "hmm; right",
        "Sure; done",
    )
    assert len((await run(page, ""))["messages"]) == 2  # the same turn again
    sent = await run(page, "9", stop=MARKUP)
    assert [message["content"] for message in sent["messages"]] == [
        "Be brief",
        f"{MARKUP}7",
        "Sure; done",
        "9",
    ]
    shown = await page.locator("#history li").all_text_contents()
    assert shown == [f"{MARKUP}7", "Reasoninghmm; rightSure; done", "9"]
    assert (await page.text_content("#answer")).startswith("<tool_call>")
    assert await page.locator("main img, main script, tool_call").count() == 0


async def copy_curl(page):
    await page.click("#copy")
    await expect(page.get_by_role("status")).to_have_text("Copied")
    return await page.evaluate("navigator.clipboard.readText()")


async def run_in_shell(command, folder, **variables):
    pipes = dict.fromkeys(("stdin", "stdout"), asyncio.subprocess.PIPE)
    environment = {"PATH": os.environ["PATH"], **variables}
    shell = await asyncio.create_subprocess_exec("sh", cwd=folder, env=environment, **pipes)
    return json.loads((await shell.communicate(command.encode()))[0])


async def test_the_key_is_asked_for_and_the_copied_curl_works(visit, api, tmp_path):
    async with serving(api.service, "sésame", extra_routes=routes()) as server:
        page = await visit(server)
        await expect(page.get_by_role("alert")).to_contain_text("needs an API key")
        await page.fill("#key", "barley")
        await page.click("#run")
        await expect(page.get_by_role("alert")).to_contain_text("key is wrong")
        await page.fill("#key", "sésame")
        await run(page, 'it\'s $(touch pwned) `touch pwned` \\ "é"\n1', stop="branch")
        command = await copy_curl(page)
        assert "sésame" not in command
        reply = await run_in_shell(command, tmp_path, STOPLINE_API_KEY="sésame")
        assert reply["choices"][0]["text"] == await page.text_content("#answer") == " Oaks have a "
        await page.reload()
        assert "sésame" not in await page.evaluate("JSON.stringify([sessionStorage, localStorage])")
    assert list(tmp_path.iterdir()) == []


async def test_text_streams_in_until_a_cancel_or_a_failure(visit):
    service = ScriptedService(Delta(0, text=MARKUP), HANG)
    async with serving(service, extra_routes=routes()) as server:
        page = await visit(server)
        await page.click("#run")
        await expect(page.locator("#answer")).to_have_text(MARKUP)
        assert service.num_open == 1
        await page.click("#cancel")
        await expect(page.get_by_role("status")).to_have_text("Cancelled")
        await eventually(lambda: service.num_open == 0)

        service.script = [Delta(0, text="so far"), ServingError("unavailable", "the engine failed")]
        await run(page, "again")
        await expect(page.get_by_role("alert")).to_contain_text("failed")


async def test_typing_goes_on_while_a_turn_waits_and_a_failed_turn_is_taken_back(visit, server):
    page = await visit(server, "Chat")
    held = asyncio.Queue()
    await page.route("**/completions", held.put)

    async def send_then_type(text):
        await page.click("#run")
        route = await held.get()
        await page.locator("#prompt").press_sequentially(text)
        await route.continue_()
        await expect(page.locator("#run")).to_be_enabled()

    await page.fill("#prompt", "1")
    await send_then_type("next")
    assert await page.input_value("#prompt") == "next"

    await page.fill("[name=temperature]", "9")
    await send_then_type("more")
    await expect(page.get_by_role("alert")).to_contain_text("temperature")
    assert await page.text_content("#answer") == "Oaks have a branch or two here."
    assert await page.locator("#history li").all_text_contents() == ["1"]
    assert await page.input_value("#prompt") == "next\nmore"


async def test_a_long_chat_keeps_the_answer_the_buttons_and_errors_in_sight(visit, server):
    page = await visit(server, "Chat")
    for _ in range(5):
        await run(page, "many\nlines\n2")
    await expect(page.locator("[name=max_tokens]")).to_be_in_viewport(ratio=1)
    for size in (LAPTOP, PHONE):
        await page.set_viewport_size(size)
        await run(page, "refused", temperature="9")
        for name in ("answer", "summary", "prompt", "cancel", "error"):
            await expect(page.locator(f"#{name}")).to_be_in_viewport(ratio=0.95)
        assert await page.evaluate("document.documentElement.scrollWidth") == size["width"]


async def test_a_reload_keeps_the_chat_the_settings_and_the_model(visit, server):
    page = await visit(server, "Chat")
    await page.get_by_label("Model", exact=True).select_option("team/alias")
    await page.check("[name=include_stop_str_in_output]")
    first = await run(page, "7", system="Be brief", stop_regex="a{9}\nb{9}\n" + "c" * 99, seed="4")
    await page.fill("#prompt", "a draft")
    await page.reload()
    await expect(page.locator("#model")).to_have_text("team/alias")
    assert await page.input_value("#prompt") == "a draft"
    assert await page.text_content("#answer") == "Sure; done"
    assert await page.locator("[name=stop_regex]").evaluate("box => box.scrollHeight <= box.clientHeight")
    assert await run(page, "") == first
    assert first["model"] == "team/alias"


async def test_the_defaults_cut_nothing_and_the_examples_are_accepted(visit, server):
    page = await visit(server, "Chat")
    examples = {name: await page.get_attribute(f"#{name}", "placeholder") for name in ("criteria", "tools")}
    await run(page, "1", **examples)
    assert await page.text_content("#answer") == "Oaks have a branch or two here."


async def test_a_tool_call_is_shown_and_its_result_sent(visit, server):
    page = await visit(server, "Chat")
    await run(page, "9", tools=json.dumps([{"type": "function", "function": WEATHER}]))
    assert await page.text_content("#answer") == ""
    await expect(page.locator("#calls code")).to_have_text(re.compile(r'weather\(\{"city": ?"Oslo"\}\)'))
    await page.get_by_label("Result of weather").fill("rain 1")
    _, called, result = (await run(page, ""))["messages"]
    assert result == {"role": "tool", "tool_call_id": called["tool_calls"][0]["id"], "content": "rain 1"}
    assert await page.locator("#history small").all_text_contents() == ["Tool call", "Tool result"]
    assert (await page.text_content("#answer")).startswith("Oaks")


async def test_pictures_go_as_data_urls_and_large_ones_are_scaled_down(visit, server):
    page = await visit(server, "Chat")
    prose = {**bitmap(1, 1), "buffer": b"prose"}
    await page.set_input_files("#file", [bitmap(3, 3), prose, bitmap(2, 2), bitmap(3072, 100)])
    await expect(page.get_by_role("alert")).to_contain_text("a.bmp is not a picture")
    await page.get_by_label("Remove this picture").first.click()
    await page.route("**/completions", lambda route: None)
    async with page.expect_request("**/completions") as sent:
        await page.click("#run")
    small, large, text = (await sent.value).post_data_json["messages"][0]["content"]
    url = f"data:image/bmp;base64,{base64.b64encode(bitmap(2, 2)['buffer']).decode()}"
    assert small == {"type": "image_url", "image_url": {"url": url}}
    assert large["image_url"]["url"].startswith("data:image/jpeg;base64,")
    assert text == {"type": "text", "text": "Name three rivers."}
    await expect(page.locator("#history img").last).to_have_js_property("naturalWidth", 1536)
    await page.click("#cancel")
    await expect(page.locator("#pictures img")).to_have_count(2)


async def test_a_large_picture_keeps_its_transparency(visit, server):
    logo, file = Image.new("RGBA", (800, 400)), BytesIO()
    logo.paste("white", (0, 0, 400, 400))
    logo.save(file, "PNG", compress_level=0)
    page = await visit(server, "Chat")
    await page.set_input_files("#file", {"name": "a.png", "mimeType": "image/png", "buffer": file.getvalue()})
    url = await page.get_attribute("#pictures img", "src")
    data = base64.b64decode(url.partition(",")[2])
    assert len(data) < 2**20 < file.tell()
    assert [Image.open(BytesIO(data)).getpixel((x, 200))[3] for x in (200, 600)] == [255, 0]


async def test_a_text_model_says_that_it_sees_no_picture_and_curl_takes_a_large_one(visit, server, tmp_path):
    page = await visit(server, "Chat")
    await page.set_input_files("#file", bitmap(340, 340))
    await run(page, "1")
    await expect(page.get_by_role("alert")).to_contain_text("reciter cannot see pictures")

    answered = 'data: {"choices": [{"delta": {"content": "A cat"}}]}\n\n'  # as if by a model that sees
    await page.route("**/completions", lambda route: route.fulfill(body=answered), times=1)
    await run(page, "1")
    await run(page, "2")
    await expect(page.locator("#notes")).to_contain_text("reciter cannot see pictures, so it got a note")
    reply = await run_in_shell(await copy_curl(page), tmp_path)
    assert reply["choices"][0]["message"]["content"] == await page.text_content("#answer")


async def test_enter_on_an_empty_line_is_a_stop_and_a_pattern_is_shown_as_typed(visit, server):
    page = await visit(server)
    await page.press("[name=stop]", "Enter")
    assert await page.input_value("[name=stop]") == "\\n"
    await page.locator("[name=stop]").press_sequentially("\nx\n")
    assert (await run(page, "2"))["stop"] == ["\n", "x"]
    assert (await run(page, "1", stop="\n\n", stop_regex=r"b\w+h"))["stop"] == ["\n\n"]
    assert (await facts(page))["Stop reason"] == r"b\w+h"
    await run(page, "1", stop_regex=r"(\w")
    await expect(page.get_by_role("alert")).to_contain_text(r"'(\w'")


async def test_an_outage_is_put_in_plain_words(visit, server):
    page = await visit(server)
    await run(page, "2")
    for outage in (lambda route: route.abort(), lambda route: route.fulfill(status=502, body="<html>")):
        await page.route("**/completions", outage)
        await run(page, "1")
        await expect(page.get_by_role("alert")).to_contain_text("Cannot reach the server.")
        assert await page.text_content("#answer") == ""
    await page.get_by_label("Earlier answer").click()
    assert await page.text_content("#answer") == " first line\n second"
    await expect(page.locator("#question")).to_be_visible()
    assert await page.text_content("#asked") == "2"


async def test_the_policy_is_strict_and_only_the_pages_files_are_served(server):
    policy = (await server.http.get("/")).headers["content-security-policy"]
    assert policy.startswith("default-src 'none'")
    assert "unsafe" not in policy
    assert (await server.http.get("/static/%2e%2e/routes.py")).status_code == 404
