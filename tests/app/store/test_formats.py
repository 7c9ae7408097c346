"""Every release must open what an earlier one stored, and finish the work that it left.

The samples never change. With a new revision, `python -m tests.app.store.test_formats` adds one.
"""

import asyncio
import contextlib
import copy
import json
import sqlite3
import tempfile
from pathlib import Path

import pytest

from stopline.app.store.storage.database import REVISION
from stopline.deployments.messages import Admission, Delta, ScoredToken, Token
from tests.support import batches
from tests.support.api import END, ScriptedService, events, said, serving, with_clients

FORMATS = Path(__file__).with_name("formats")
BEGUN = Delta(
    0,
    "Once",
    [7],
    logprobs=[ScoredToken(Token(7, b"Once"), -0.5, [])],
    admission=Admission(weights="first", max_seq_len=64),
)


class Model(ScriptedService):
    """It leaves the prompt `hang` unfinished if asked to, and notes what it is told to go on from."""

    hangs, delivered = False, None

    async def generate(self, request, delivered=None):
        self.requests.append(request)
        self.delivered = copy.deepcopy(delivered) or self.delivered
        if self.hangs and "hang" in repr(request.prompts):
            if request.stream:
                yield BEGUN
            await asyncio.Event().wait()
        yield Delta(0, " more", finish=END.finish)


def test_the_present_format_has_a_sample():
    assert (FORMATS / f"{REVISION}.json").exists()


@pytest.mark.parametrize("path", sorted(FORMATS.glob("*.json")), ids=lambda path: path.stem)
async def test_a_sample_is_read_and_its_work_finished(path, tmp_path):
    sample = json.loads(path.read_text())
    with contextlib.closing(sqlite3.connect(tmp_path / "store.db")) as database:
        database.executescript("\n".join(sample["sql"]))
    for name, data in sample["files"].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(bytes.fromhex(data))

    async with serving(model := Model(), store={"store_url": f"sqlite:///{tmp_path}/store.db"}) as api:
        for url, expected in sample["replies"].items():
            reply = (await api.http.get(url)).raise_for_status()
            assert (
                expected.items() <= reply.json().items()
                if isinstance(expected, dict)
                else expected == reply.text
            )

        seen = events((await api.http.get(f"/v1/responses/{sample['background']}?stream=true")).text)
        assert [each["sequence_number"] for each in seen] == list(range(len(seen)))
        assert seen[-1]["response"]["output"][0]["content"][0]["text"] == "Once more"
        assert model.delivered == BEGUN

        async with with_clients(api):
            batch = await api.openai.batches.retrieve(sample["batch"])
            _, done, expired = await batches.results(api.openai, batch)
        assert sorted(each["custom_id"] for each in done + expired) == ["0", "1", "2"]
        assert {"0", "1"} <= {each["custom_id"] for each in done}

        await api.http.post(
            "/v1/responses", json={"previous_response_id": sample["background"], "input": "d"}
        )
        texts = [each["content"] for each in model.requests[-1].prompts[0].messages]
        assert texts == ["Grüße", " more", "hang", "Once more", "d"]


async def _fill(api):
    async def post(url, **body):
        return (await api.http.post(url, json=body)).raise_for_status().json()["id"]

    chat = await post("/v1/conversations", items=said("a"), metadata={"k": "v"})
    first = await post("/v1/responses", input="Grüße")
    ended = await post("/v1/responses", input="b", conversation=chat, background=True)
    await api.http.get(f"/v1/responses/{ended}?stream=true")
    batch, *_ = await batches.results(api.openai, await batches.submit(api.openai, batches.numbered(2)))
    urls = [
        *(f"/v1/conversations/{chat}{end}" for end in ("", "/items")),
        *(f"/v1/responses/{first}{end}" for end in ("", "/input_items")),
        *(f"/v1/responses/{ended}{end}" for end in ("", "?stream=true")),
        *(f"/v1/files/{batch.output_file_id}{end}" for end in ("", "/content")),
        f"/v1/batches/{batch.id}",
    ]
    replies = {url: await api.http.get(url) for url in urls}
    is_text = ("=true", "/content")

    api.service.hangs = True
    background = await post("/v1/responses", input="hang", previous_response_id=first, background=True)
    batch = await batches.submit(api.openai, batches.numbered(2) + batches.line("2", prompt="hang"))
    await batches.follow(api.openai, batch, until=lambda batch: batch.request_counts.completed == 2)
    return {
        "replies": {
            url: each.text if url.endswith(is_text) else each.json() for url, each in replies.items()
        },
        "background": background,
        "batch": batch.id,
    }


async def _write_sample(folder):
    settings = {"store_url": f"sqlite:///{folder}/store.db", "store_ttl_s": 100 * 365 * 86400}
    async with serving(Model(), store=settings) as api, with_clients(api):
        sample = await _fill(api)
    with contextlib.closing(sqlite3.connect(folder / "store.db")) as database:
        sample["sql"] = list(database.iterdump())
    files = sorted(folder.glob("store.db-files/*/*"))
    sample["files"] = {str(each.relative_to(folder)): each.read_bytes().hex() for each in files}
    with (FORMATS / f"{REVISION}.json").open("x") as file:
        print(json.dumps(sample, indent=1), file=file)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(_write_sample(Path(scratch)))
