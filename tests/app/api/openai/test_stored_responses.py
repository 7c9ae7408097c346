import asyncio

import openai
import pytest
from sqlalchemy import func, select

from stopline.app.store.sql import tables
from stopline.app.store.sql.transaction import Transaction
from stopline.deployments.messages import Delta, ToolCallDelta
from tests.support.api import END, WEATHER, ScriptedService, events, said, serving, with_clients

HELLO = Delta(0, "hello")


@pytest.fixture
async def stored(store_settings):
    async with serving(ScriptedService(HELLO, END), store=store_settings) as api, with_clients(api):
        yield api


async def streamed(api, **body):
    """The scripted service does not merge its deltas for a whole reply."""
    reply = await api.http.post("/v1/responses", json={"stream": True, **body})
    assert reply.status_code == 200, reply.text
    return events(reply.text)[-1]["response"]


def shown(api):
    return [(each["role"], each["content"]) for each in api.service.requests[-1].prompts[0].messages]


def count_rows(tx):
    kept = (table for table in tables.metadata.tables.values() if table is not tables.usage)
    return sum(tx.execute(select(func.count()).select_from(table)).scalar() for table in kept)


async def test_a_response_is_read_and_continued_on_another_replica_until_it_is_deleted(
    stored, store_settings
):
    first = await streamed(stored, input="a", instructions="old", metadata={"k": "\0"})
    async with serving(stored.service, store=store_settings) as other, with_clients(other):
        assert (await other.http.get(f"/v1/responses/{first['id']}")).json() == first
        second = await streamed(other, input="b", previous_response_id=first["id"], instructions="new")
        assert shown(other) == [("system", "new"), ("user", "a"), ("assistant", "hello"), ("user", "b")]

    responses = stored.openai.responses
    assert (await responses.retrieve(second["id"])).previous_response_id == first["id"]
    await responses.delete(first["id"])
    with pytest.raises(openai.NotFoundError):
        await responses.retrieve(first["id"])
    listed = [item async for item in responses.input_items.list(second["id"], limit=2)]
    assert [item.content[0].text for item in listed] == ["b", "hello", "a"]
    assert listed[::-1] == [
        item async for item in responses.input_items.list(second["id"], limit=1, order="asc")
    ]

    await responses.delete(second["id"])
    assert (await stored.store.run("", count_rows), await stored.store.run("", Transaction.lock)) == (0, 0)


async def test_references_stand_for_calls_and_reasoning(stored):
    stored.service.script = [
        Delta(0, reasoning="hm", tool_calls=[ToolCallDelta(0, "{}", "c1", "weather")]),
        END,
    ]
    first = await streamed(stored, input="a", tools=[{"type": "function", **WEATHER}])
    thought, call = first["output"]
    result = {"type": "function_call_output", "call_id": "c1", "output": "rain"}
    await streamed(stored, input=[*said("a"), thought, call, result])
    await streamed(
        stored,
        input=[*said("a"), {"type": "item_reference", "id": thought["id"]}, {"id": call["id"]}, result],
    )
    await streamed(stored, input=[result], previous_response_id=first["id"])
    spelled, *others = (each.prompts for each in stored.service.requests[1:])
    assert others == [spelled] * 2 and spelled[0].messages[1]["reasoning_content"] == "hm"


@pytest.mark.parametrize("way", ["previous_response_id", "item_reference", "resent", "conversation"])
async def test_a_chain_takes_space_in_proportion_to_its_length(way):
    async with serving(ScriptedService(HELLO, END)) as api:
        conversation = (await api.http.post("/v1/conversations")).json()["id"]
        history, last, sizes = [], {}, []
        for turn in range(12):
            history += said(f"question {turn:03}")
            links = {"previous_response_id": last.get("id"), "conversation": conversation}
            last = await streamed(
                api, **{"input": history[-1:], way: links[way]} if way in links else {"input": history}
            )
            reference = {"type": "item_reference", "id": last["output"][0]["id"]}
            history.append(
                reference if way == "item_reference" else {"role": "assistant", "content": "hello"}
            )
            sizes.append(await api.store.run("", Transaction.lock))
        assert len(shown(api)) == 23
        assert sizes[-1] - sizes[-2] == sizes[2] - sizes[1]


async def test_a_conversation_is_edited_by_its_client_and_grows_with_each_response(stored):
    conversations = stored.openai.conversations
    made = await conversations.create(items=said("a") + said("a"), metadata={"k": "v"})
    response = await streamed(stored, input="b", conversation={"id": made.id}, store=False)
    again = await conversations.items.create(made.id, items=[{"id": response["output"][0]["id"]}])
    listed = [item async for item in conversations.items.list(made.id, limit=2, order="asc")]
    assert [item.content[0].text for item in listed] == ["a", "a", "b", "hello", "hello"]
    assert len({item.id for item in listed}) == 5 and listed[-1] == again.data[0]
    assert await conversations.items.retrieve(listed[2].id, conversation_id=made.id) == listed[2]
    assert (await stored.http.get(f"/v1/responses/{response['id']}")).status_code == 404

    for item in (listed[0], *listed[3:]):
        await conversations.items.delete(item.id, conversation_id=made.id)
    with pytest.raises(openai.BadRequestError, match=r"items\[0\]"):
        await conversations.items.create(made.id, items=said([{"type": "input_text"}]))
    await streamed(stored, conversation=made.id, store=False)
    assert shown(stored) == [("user", "a"), ("user", "b")]

    await conversations.update(made.id, metadata={"longer": "value"})
    assert (await conversations.retrieve(made.id)).metadata == {"longer": "value"}
    assert (await conversations.delete(made.id)).deleted
    assert (await stored.store.run("", count_rows), await stored.store.run("", Transaction.lock)) == (0, 0)


async def test_to_another_tenant_every_id_is_unknown(store_settings, tmp_path):
    (tmp_path / "keys").write_text("ann: {key: key-of-ann-1234567}\nbob: {key: key-of-bob-1234567}")
    async with serving(ScriptedService(HELLO, END), keys_file=tmp_path / "keys", store=store_settings) as api:
        api.http.headers["x-api-key"] = "key-of-ann-1234567"
        chat = (await api.http.post("/v1/conversations")).json()["id"]
        response = await streamed(api, input="a", conversation=chat, background=True)
        item, path = response["output"][0]["id"], f"/v1/responses/{response['id']}"
        bodies = [{"previous_response_id": response["id"]}, {"conversation": chat}, {"input": [{"id": item}]}]
        chat = f"/v1/conversations/{chat}"
        calls = [
            *(("POST", f"/v1/responses{end}", body) for body in bodies for end in ("", "/input_tokens")),
            *(("GET", path + end, None) for end in ("", "?stream=true", "/input_items")),
            *(("GET", chat + end, None) for end in ("", "/items", f"/items/{item}")),
            ("POST", "/v1/conversations", {"items": [{"id": item}]}),
            *(("POST", each, {"items": []}) for each in (f"{path}/cancel", chat, f"{chat}/items")),
            *(("DELETE", each, None) for each in (path, f"{chat}/items/{item}", chat)),
        ]
        api.service.script = [END]
        for name, status in [("bob", 404), ("ann", 200)]:
            api.http.headers["x-api-key"] = f"key-of-{name}-1234567"
            for method, url, body in calls:
                assert (await api.http.request(method, url, json=body)).status_code == status, (
                    name,
                    url,
                    body,
                )


async def test_odd_ids_and_parameters_are_refused_by_name(stored):
    name = (await streamed(stored, input=[{"role": "user", "content": "\0", "id": "\0"}]))["id"]
    chat = (await stored.http.post("/v1/conversations")).json()["id"]
    for url, status, param in [
        ("/v1/responses/%00", 404, None),
        ("/v1/responses/%00?stream=true", 404, None),
        (f"/v1/conversations/{chat}/items/%00", 404, None),
        (f"/v1/conversations/{chat}/items?after=%00", 400, "after"),
        (f"/v1/responses/{name}?stream=true", 400, None),
        (f"/v1/responses/{name}?stream=true&starting_after=x", 400, "starting_after"),
        (f"/v1/responses/{name}/input_items?limit=101", 400, "limit"),
        (f"/v1/responses/{name}/input_items?order=up", 400, "order"),
        (f"/v1/responses/{name}/input_items?after=a", 400, "after"),
    ]:
        reply = await stored.http.get(url)
        assert (reply.status_code, reply.json()["error"]["param"]) == (status, param), url
    error = (await stored.http.post("/v1/responses", json={"input": [*said("a"), {"id": "\0"}]})).json()[
        "error"
    ]
    assert error["param"] == "input[1]" and "store: false" in error["message"]


async def test_what_has_expired_is_gone_but_for_the_history_that_a_later_response_needs(stored):
    first = await streamed(stored, input="a", background=True)
    second = await streamed(stored, input="b", previous_response_id=first["id"])
    for response, num_rows in [(first, 5), (second, 0)]:
        await stored.store.run("", Transaction.update, tables.responses, response["id"], expires_at=1)
        assert (await stored.http.get(f"/v1/responses/{response['id']}")).status_code == 404
        await stored.store.sweep()
        assert await stored.store.run("", count_rows) == num_rows
    assert await stored.store.run("", Transaction.lock) == 0


async def test_no_file_has_what_was_deleted_or_was_never_to_be_stored(tmp_path):
    def on_disk(text):
        return any(text in each.read_bytes() for each in tmp_path.iterdir())

    async with serving(ScriptedService(), store={"store_url": f"sqlite:///{tmp_path}/s"}) as api:
        name = (await streamed(api, input="stored secret", background=True))["id"]
        await streamed(api, input="passing secret", store=False, previous_response_id=name)
        assert on_disk(b"stored secret") and not on_disk(b"passing secret")
        await api.http.delete(f"/v1/responses/{name}")
        assert not on_disk(b"secret")


async def test_one_request_id_makes_two_responses(scripted):
    posts = (
        scripted.http.post("/v1/responses", json={"input": "a"}, headers={"x-request-id": "r"}) for _ in "12"
    )
    assert len({reply.json()["id"] for reply in await asyncio.gather(*posts)}) == 2


async def test_references_cannot_make_a_request_larger_than_it_could_be_sent():
    async with serving(ScriptedService(Delta(0, "x" * 1000), END, max_body_size=4096)) as api:
        last = await streamed(api, input="a")
        replies = [
            await api.http.post("/v1/responses", json={"input": [{"id": last["output"][0]["id"]}] * 5})
        ]
        for _ in range(2):
            last = await streamed(api, input="a", previous_response_id=last["id"])
        replies.append(await api.http.post("/v1/responses", json={"previous_response_id": last["id"]}))
        assert [each.json()["error"]["code"] for each in replies] == ["context_length_exceeded"] * 2


@pytest.mark.parametrize(
    ("store", "status", "code"),
    [
        ({"store_quota": 1024}, 429, "store_quota_exceeded"),
        ({"store_url": "sqlite:////dev/null/store.db"}, 503, "store_unavailable"),
    ],
)
async def test_a_store_that_cannot_keep_an_answer_refuses_it_beforehand_and_no_other(store, status, code):
    async with serving(ScriptedService(), store=store) as api:
        for more in ({}, {"stream": True}, {"background": True}):
            reply = await api.http.post("/v1/responses", json={"input": "a" * 2000, **more})
            assert (reply.status_code, reply.json()["error"]["code"]) == (status, code)
        assert not api.service.requests
        assert (await streamed(api, input="a", store=False))["store"] is False
        assert (await api.http.post("/v1/chat/completions", json={"messages": said("a")})).status_code == 200


async def test_a_stream_that_cannot_be_stored_does_not_claim_to_have_completed(scripted, monkeypatch):
    def fail(*_):
        raise OSError("lost")

    monkeypatch.setattr("stopline.app.store.sql.responses.save", fail)
    reply = await scripted.http.post(
        "/v1/responses", json={"input": "a", "stream": True}, headers={"prefer": "error-event"}
    )
    seen = events(reply.text)
    assert [each["type"] for each in seen[-3:]] == ["response.output_item.done", "response.failed", "error"]
    assert [each["sequence_number"] for each in seen] == list(range(len(seen)))


async def test_with_no_store_a_response_says_so_and_what_needs_one_is_refused():
    async with serving(ScriptedService(), store={"store_url": "none"}) as api:
        reply = await api.http.post("/v1/responses", json={"input": "a", "store": True})
        assert reply.json()["store"] is False and "store_url=none" in reply.headers["warning"]
        for more in ({"background": True}, {"previous_response_id": "a"}, {"conversation": "a"}):
            error = (await api.http.post("/v1/responses", json={"input": "a", **more})).json()["error"]
            assert [error["param"]] == list(more) and "store_url=none" in error["message"]
        assert (await api.http.post("/v1/conversations")).status_code == 400
