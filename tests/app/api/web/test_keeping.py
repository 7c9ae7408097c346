"""The playground loses nothing that was typed or answered, and asks only the model that it shows."""

import json

import pytest

from stopline.app.api.registry import ModelRegistry
from stopline.app.api.web.routes import routes
from stopline.app.graph.settings import Settings
from stopline.deployments.messages import Delta, Explanation, Finish, Output
from stopline.deployments.messages.errors import ServingError
from tests.support import reciter
from tests.support.api import HANG, WEATHER, ScriptedService, serving
from tests.support.local import local_service
from tests.support.playground import PHONE, bitmap, expect, run

LONG_NAME = "an-organisation-with-a-long-name/Some-Model-3.1-Instruct-"


def whole(text):
    times = {"queued_s": 0, "first_token_s": 0, "total_s": 0}
    why = Explanation(summary="Ended.", prompt_tokens=[], tokens=[], matched_text=None, cut_text="", **times)
    finish = Finish(reason="stop", prompt_tokens=1, completion_tokens=1, explanation=why)
    return Delta(0, text=text, finish=finish)


@pytest.fixture
async def scripted():
    async with serving(ScriptedService(whole("whole")), extra_routes=routes()) as server:
        yield server


async def start_fragment(page, server, prompt, text):
    server.service.script = [Delta(0, text=text), HANG]
    await page.fill("#prompt", prompt)
    await page.click("#run")
    await expect(page.locator("#answer")).to_have_text(text)


async def test_the_chosen_model_answers_after_a_reload_and_no_other_takes_its_place(visit):
    models = [ScriptedService(whole(size), model=LONG_NAME + size) for size in ("8B", "70B")]
    async with serving(ModelRegistry(Settings.parse({}), models), "sesame", extra_routes=routes()) as server:
        page = await visit(server, "Chat")
        await page.set_viewport_size(PHONE)
        await expect(page.get_by_role("alert")).to_contain_text("needs an API key")
        place = await page.locator("#run").bounding_box()
        await page.fill("#key", "sesame")
        await page.click("#run", delay=100)
        await expect(page.locator("#answer")).to_have_text("8B")
        await expect(page.locator("#run")).to_be_focused()
        assert await page.locator("#run").bounding_box() == place

        await page.get_by_label("Model", exact=True).select_option(LONG_NAME + "70B")
        assert await page.locator("#model").evaluate("name => name.scrollWidth <= name.clientWidth")
        await page.fill("#prompt", "and you?")
        await page.reload()
        await page.fill("#key", "sesame")
        await page.press("#key", "Enter")
        await expect(page.locator("#answer")).to_have_text("70B")
        await expect(page.locator("#history .mark")).to_have_text(LONG_NAME + "8B")
        assert await page.text_content("#model") == await page.text_content("#author") == LONG_NAME + "70B"

        # The tab's model is one that this server, or this key, does not offer.
        async with serving(models[0], "sesame") as other:

            async def forward(route):
                url = route.request.url.replace(server.url, other.url)
                await route.fulfill(response=await route.fetch(url=url))

            await page.route("**/v1/**", forward)
            await run(page, "still there?")
            await expect(page.get_by_role("alert")).to_contain_text("70B is not on this server")
            await expect(page.locator("#gone")).to_be_visible()
        assert await page.text_content("#model") == LONG_NAME + "70B"
        assert await page.input_value("#prompt") == "still there?"
        assert [len(model.requests) for model in models] == [1, 1]


@pytest.mark.parametrize(("mode", "again"), [("Chat", ""), ("Completion", "ask")])
async def test_a_whole_answer_comes_back_when_running_it_again_is_cut_off(visit, scripted, mode, again):
    page = await visit(scripted, mode)
    await run(page, "ask")
    await start_fragment(page, scripted, again, "cancelled")
    await page.keyboard.press("Escape")
    await expect(page.locator("#answer")).to_have_text("whole")
    await start_fragment(page, scripted, again, "reloaded")
    await page.reload()
    await expect(page.locator("#answer")).to_have_text("whole")
    await expect(page.locator("#why")).to_be_visible()
    for text in ("cancelled", "reloaded"):
        await page.get_by_label("Later answer").click()
        assert await page.text_content("#answer") == text
        assert text in await page.text_content(".unfinished #summary")


async def test_a_fragment_stays_marked_and_an_unanswered_message_returns_to_its_box(visit, scripted):
    page = await visit(scripted, "Chat")
    await start_fragment(page, scripted, "one", "half")
    await page.click("#cancel")
    await start_fragment(page, scripted, "two", "part")
    await page.reload()
    scripted.service.script = [HANG]
    await page.fill("#prompt", "three")
    await page.click("#run")
    await page.fill("#prompt", "four")
    await page.reload()
    await expect(page.locator("#prompt")).to_have_value("three\nfour")
    scripted.service.script = [whole("whole")]
    await run(page, "five")
    await expect(page.locator("#history .unfinished")).to_contain_text(["cancelled", "reloaded"])


async def test_the_text_outlasts_pictures_that_fill_the_storage(visit, scripted):
    page = await visit(scripted, "Chat")
    await page.set_input_files("#file", [bitmap(500 + extra, 500) for extra in range(5)])
    answered = 'data: {"choices": [{"delta": {"content": "cats"}}]}\n\n'
    await page.route("**/completions", lambda route: route.fulfill(body=answered), times=1)
    await run(page, "look")
    await page.reload()
    await expect(page.locator("#answer")).to_have_text("cats")
    await expect(page.locator("#history img").last).to_have_js_property("naturalWidth", 504)
    num_lost = await page.locator("#history .lost").count()
    parts = (await run(page, "go on"))["messages"][0]["content"]
    assert [part.get("text") for part in parts] == ["[picture omitted]"] * num_lost + [None] * (
        5 - num_lost
    ) + ["look"]
    assert 0 < num_lost < 5


async def test_without_storage_the_page_works_and_asks_before_it_is_left(visit, scripted):
    page = await visit(scripted)
    await page.add_init_script("Object.defineProperty(window, 'sessionStorage', { get() { throw 0; } })")
    await page.reload()
    await run(page, "ask")
    await expect(page.locator("#unsaved")).to_be_visible()
    async with page.expect_event("dialog") as asked:
        await page.close(run_before_unload=True)
    await (await asked.value).dismiss()
    assert await page.text_content("#answer") == "whole"


async def test_tabs_keep_their_own_chats_and_a_new_chat_can_be_undone(visit, scripted):
    pages = {text: await visit(scripted, "Chat") for text in ("left", "right")}
    for text, page in pages.items():
        await run(page, text)
    for text, page in pages.items():
        await page.reload()
        await expect(page.locator("#history li")).to_have_text([text])
    await page.set_input_files("#file", bitmap(2, 2))
    await expect(page.locator("#pictures img")).to_have_count(1)
    await page.dblclick("#reset")
    await expect(page.locator("#history li, #pictures img")).to_have_count(0)
    await page.click("#undo")
    await expect(page.locator("#history li, #pictures img")).to_have_count(2)


async def test_two_calls_keep_their_results_and_none_is_sent_empty(visit, tmp_path, monkeypatch):
    monkeypatch.setitem(reciter.NEXT, reciter.IDS["</tool_call>"], reciter.IDS["<tool_call>"])
    with local_service(reciter.write_reciter(tmp_path)) as service:
        async with serving(service, extra_routes=routes()) as server:
            page = await visit(server, "Chat")
            await run(page, "9", tools=json.dumps({"type": "function", "function": WEATHER}), max_tokens="10")
            first, second = await page.get_by_label("Result of weather").all()
            await first.fill("rain\nand wind")
            await first.press("Enter")
            await expect(second).to_be_focused()
            await page.click("#run")
            await expect(page.get_by_role("alert")).to_contain_text("is empty")
            await expect(second).to_be_in_viewport(ratio=0.95)
            await page.get_by_role("radiogroup").get_by_text("Completion").click()
            await page.reload()
            await page.get_by_role("radiogroup").get_by_text("Chat").click()
            assert len(service.group.submitted) == 1

            await second.fill("sun 1")
            async with page.expect_request("**/completions") as sent:
                await second.press("Enter")
            _, called, *results = (await sent.value).post_data_json["messages"]
            assert [each["content"] for each in results] == ["rain\nand wind", "sun 1"]
            assert [each["tool_call_id"] for each in results] == [each["id"] for each in called["tool_calls"]]
            await expect(page.locator("#answer")).to_contain_text("here.")
            await expect(page.locator("#prompt")).to_be_focused()


async def test_an_engine_error_in_mid_stream_keeps_the_fragment_and_says_so(visit, server, monkeypatch):
    group = server.service.group
    failure, on_step = ServingError("internal", "the logits were not finite").failure, group._on_step
    tokens = []

    def fail_after_five_tokens(step):
        if len(tokens) >= 5:
            step.outputs[:] = [Output(each.sequence, [], failure=failure) for each in step.outputs]
        tokens.extend(token for each in step.outputs for token in each.token_ids)
        on_step(step)

    monkeypatch.setattr(group, "_on_step", fail_after_five_tokens)
    page = await visit(server, "Chat")
    await run(page, "6")
    await expect(page.get_by_role("alert")).to_contain_text("the logits were not finite")
    await page.reload()
    await expect(page.locator("#answer")).to_contain_text("tick tock")
    await expect(page.locator("#summary")).to_have_text("Unfinished: the request failed.")
