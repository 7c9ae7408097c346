"""Images on every API, through the whole pipeline on a tiny Qwen3-VL."""

import asyncio
import threading

import pytest

from stopline.app.api import handle
from stopline.deployments.preprocess.images import inspector
from tests.support.api import as_fleet, events, said, serving
from tests.support.image_models import Reference, as_file, as_url, noise
from tests.support.local import local_service
from tests.support.waiting import eventually

URL = as_url(noise(0))
BLOCK = {
    "type": "image",
    "source": {"type": "base64", "media_type": "image/png", "data": URL.partition(",")[2]},
}
GREEDY = {"temperature": 0, "ignore_eos": True}
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
PARTS = {
    CHAT: {"type": "image_url", "image_url": {"url": URL, "detail": "auto"}},
    RESPONSES: {"type": "input_image", "image_url": URL},
    MESSAGES: BLOCK,
}


@pytest.fixture(scope="module")
async def api(image_model):
    with local_service(image_model("qwen3_vl")) as service:
        async with serving(service) as api:
            yield api


def part(source):
    return {"type": "image_url", "image_url": {"url": source if isinstance(source, str) else as_url(source)}}


async def post(api, path, turns, **fields):
    names = ("input", "max_output_tokens") if path == RESPONSES else ("messages", "max_tokens")
    return await api.http.post(path, json=dict(zip(names, (turns, 4), strict=True)) | GREEDY | fields)


async def sent(api, path, turns, **fields):
    """What the engine got, and its prompt's text."""
    reply = await post(api, path, turns, **fields)
    assert reply.status_code == 200, reply.text
    request = api.service.group.submitted[-1]
    return request, await api.service.detokenize(request.prompt_ids, skip_special_tokens=False)


async def test_every_api_gives_transformers_answer(api, image_model):
    prompt_ids, ids, _ = Reference(image_model("qwen3_vl")).answer([["See", noise(0), "What?"]], 4)
    text = await api.service.detokenize(ids)
    for path, image in PARTS.items():
        before, after = ({"type": "text", "text": each} for each in ("See", "What?"))
        reply = (await post(api, path, said([before, image, after]))).raise_for_status().json()
        assert api.service.group.submitted[-1].prompt_ids == prompt_ids
        message = reply["choices"][0]["message"] if path == CHAT else reply.get("output", [reply])[0]
        assert text.strip() == (message["content"] if path == CHAT else message["content"][0]["text"]).strip()
    turns = said(["See", PARTS[CHAT], "What?"])
    whole = await handle.generate(as_fleet(api.service), {"messages": turns, "max_tokens": 4, **GREEDY})
    assert (whole["text"].strip(), whole["usage"]["prompt_tokens"]) == (text.strip(), len(prompt_ids))
    assert (await api.http.post("/tokenize", json={"messages": turns})).json()["tokens"] == prompt_ids


@pytest.mark.parametrize("path", PARTS)
async def test_a_tool_result_may_hold_an_image(api, path):
    result = ["Shot", PARTS[path]]
    call = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    turns = {
        CHAT: [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c1", "content": result},
        ],
        RESPONSES: [
            {"type": "function_call", "call_id": "c1", **call["function"]},
            {"type": "function_call_output", "call_id": "c1", "output": result},
        ],
        MESSAGES: [
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "c1", "name": "weather", "input": {}}],
            },
            *said([{"type": "tool_result", "tool_use_id": "c1", "content": result}]),
        ],
    }[path]
    request, text = await sent(api, path, [*said([part(noise(1, 16, 16))]), *turns])
    assert [image.data for image in request.images] == [as_file(noise(1, 16, 16)), as_file(noise(0))]
    assert f"Shot<|vision_start|>{'<|image_pad|>' * request.images[1].length}<|vision_end|>" in text


@pytest.mark.parametrize("images", [[], [part(URL)]])
async def test_a_typed_image_token_is_text(api, images):
    typed = "<|image_pad|> or <|video_pad|>"
    tool = {"type": "function", "function": {"name": "a", "description": "<|image_pad|>"}}
    fields = {} if images else {"tools": [tool], "tool_choice": "none"}
    request, text = await sent(api, CHAT, said([typed, *images, typed]), **fields)
    slot_id = (await api.http.post("/tokenize", json={"prompt": "<|image_pad|>"})).json()["tokens"][-1]
    slots = [place for image in request.images for place in range(image.offset, image.offset + image.length)]
    assert [place for place, each in enumerate(request.prompt_ids) if each == slot_id] == slots
    assert text.count(typed) == 2 and len(request.images) == len(images)


async def test_truncation_never_leaves_part_of_a_picture(api):
    turns = said([part(noise(1)), "a", part(URL), "b"])
    whole, _ = await sent(api, CHAT, turns)
    count = len(whole.prompt_ids) - whole.images[0].offset - 2
    request, text = await sent(api, CHAT, turns, truncate_prompt_tokens=count)
    (image,) = request.images
    assert image.digest == whole.images[1].digest and text.count("<|image_pad|>") == image.length
    assert request.prompt_ids[image.offset :] == whole.prompt_ids[whole.images[1].offset :]


@pytest.mark.parametrize("size", [(1, 1), (3, 3), (3, 90), (150, 1)])
async def test_tiny_and_thin_pictures(api, size):
    assert (await sent(api, CHAT, said([part(noise(0, *size))])))[0].images


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (["a", part(b"not a picture")], "the image at messages[0].content[1] is not a PNG"),
        ([{"type": "image_url", "image_url": {}}], "needs a data URL"),
        ([{"type": "input_audio"}], "input_audio"),
        ([part(noise(0, 64, 64))] * 20, "maximum context length"),
    ],
)
async def test_refusals(api, content, problem):
    reply = await post(api, CHAT, said(content))
    assert reply.status_code == 400 and problem in reply.json()["error"]["message"]


@pytest.mark.parametrize("path", [CHAT, MESSAGES])
@pytest.mark.parametrize(
    "url",
    [
        as_url(b"<svg/>"),
        as_url(as_file(noise(0))[:-200]),
        as_url(noise(0, 1, 300)),
        "data:;base64,@",
        "http://a.test/",
    ],
    ids=["format", "damaged", "thin", "base64", "link"],
)
async def test_an_unreadable_image_is_a_note_in_the_history_and_refused_when_new(api, path, url):
    bad = part(url) if path == CHAT else {"type": "image", "source": {"type": "url", "url": url}}
    history = [*said([bad, PARTS[path]]), {"role": "assistant", "content": "No."}]
    reply = await post(api, path, [*history, *said("Hi")])
    assert reply.status_code == 200 and "messages[0].content[0]" in reply.headers["Warning"]
    request = api.service.group.submitted[-1]
    assert "[image omitted" in await api.service.detokenize(request.prompt_ids)
    assert [image.data for image in request.images] == [as_file(noise(0))]
    reply = await post(api, path, [*history, *said([bad])])
    assert reply.status_code == 400 and "messages[2].content[0]" in reply.text


async def test_slow_pictures_do_not_hold_up_text(api, monkeypatch):
    gate, waiting, read_files = threading.Event(), [], inspector.read_files

    def read_slowly(parts, *arguments):
        if parts:
            waiting.append(1)
            assert gate.wait(30)
        return read_files(parts, *arguments)

    monkeypatch.setattr(inspector, "read_files", read_slowly)
    counts = [asyncio.create_task(post(api, CHAT, said([part(URL)]), max_tokens=1)) for _ in range(33)]
    try:
        await eventually(lambda: len(waiting) >= 32)
        await sent(api, CHAT, said("Hello"))
    finally:
        gate.set()
    assert {reply.status_code for reply in await asyncio.gather(*counts)} == {200}


async def test_a_stream_resumes_on_another_engine(api):
    body = {"messages": said([part(noise(9)), "Go"]), "max_tokens": 30, "seed": 1, "ignore_eos": True}
    expected = (await api.http.post(CHAT, json=body)).json()["choices"][0]["message"]["content"]
    api.service.group.step_s, lines = 0.03, []
    async with api.http.stream("POST", CHAT, json=body | {"stream": True}) as reply:
        async for line in reply.aiter_lines():
            lines.append(line)
            if len(lines) == 6:
                api.service.break_engine()
    (resumed,) = api.service.group.submitted
    assert resumed.output_ids and resumed.images
    assert (
        "".join(each["choices"][0]["delta"].get("content") or "" for each in events("\n".join(lines)))
        == expected
    )
