import asyncio
import random
import stat
import time

import openai
import pytest

from stopline.app.api.openai.batches import upload
from stopline.deployments.messages.errors import RequestError
from tests.support.api import ScriptedService, serving, with_clients

FORM = "multipart/form-data; boundary=b"
HEAD = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
TAIL = b'\r\n--b\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n--b--\r\n'


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(upload, "PART_BYTES", 2**16)


def kept(tmp_path):
    return list(tmp_path.rglob("file-*/*"))


async def test_a_file_larger_than_any_body_comes_back_from_another_replica(store_settings, tmp_path):
    data, service = random.randbytes(2**20), ScriptedService(max_body_size=1024)
    async with (
        serving(service, store=store_settings) as one,
        serving(service, store=store_settings) as other,
        with_clients(one),
        with_clients(other),
    ):
        lifetime = {"anchor": "created_at", "seconds": 3600}
        file = await one.openai.files.create(file=("é.jsonl", data), purpose="batch", expires_after=lifetime)
        assert (file.filename, file.bytes, file.expires_at - file.created_at) == ("é.jsonl", 2**20, 3600)
        assert await other.openai.files.retrieve(file.id) == file
        assert (await other.openai.files.content(file.id)).content == data
        assert len(kept(tmp_path)) > 1
        assert {stat.S_IMODE(each.stat().st_mode) for each in kept(tmp_path)} == {0o600}
        assert (await other.openai.files.delete(file.id)).deleted
        assert not kept(tmp_path)
        with pytest.raises(openai.NotFoundError):
            await one.openai.files.content(file.id)


async def test_an_object_store_holds_the_contents():
    from fsspec import filesystem

    store = {"store_files_url": "memory://bucket/files"}
    async with serving(ScriptedService(), store=store) as api, with_clients(api):
        file = await api.openai.files.create(file=b"text", purpose="batch")
        assert filesystem("memory").cat(f"bucket/files/{file.id}/0") == b"text"
        assert (await api.openai.files.content(file.id)).text == "text"


async def test_a_list_can_be_deleted_page_by_page(scripted):
    async with with_clients(scripted):
        files = scripted.openai.files
        ids = [(await files.create(file=b"a", purpose="batch")).id for _ in range(5)]
        assert [each.id async for each in files.list(limit=2, order="asc")] == ids
        assert not (await files.list(purpose="batch_output")).data
        assert [(await files.delete(each.id)).id async for each in files.list(limit=2)] == ids[::-1]


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (HEAD + b"a" * 2**17 + TAIL.replace(b"batch", b"vision"), 400, "only 'batch'"),
        (HEAD + b"a" * 2**17, 400, "ends before"),
        (HEAD + TAIL, 400, "file is empty"),
        (TAIL[2:], 400, "file is missing"),
        (HEAD + b"a\r\n" + HEAD + b"a" + TAIL, 400, "one file"),
        (HEAD.replace(b'"file"', b'"data"') + b"a" * 2**17 + TAIL, 400, "beside the field named file"),
        (b"--b\r\nno header\r\n", 400, "not valid multipart"),
        (HEAD + b"a" * 2**19 + TAIL, 413, "split it"),
    ],
    ids=range(8),
)
async def test_a_wrong_upload_is_told_why_and_leaves_nothing(body, status, words, monkeypatch, tmp_path):
    monkeypatch.setattr(upload, "MAX_FILE_BYTES", 2**18)

    async def without_length():
        yield body

    async with serving(ScriptedService(), store={"store_files_url": str(tmp_path / "files")}) as api:
        reply = await api.http.post("/v1/files", content=without_length(), headers={"Content-Type": FORM})
        assert (reply.status_code, kept(tmp_path)) == (status, [])
        assert words in reply.json()["error"]["message"]


def test_a_form_is_read_alike_however_it_is_split():
    data = b"a\r\n--\r\n--bb\r\n-"
    body = HEAD + data + TAIL
    for cut in range(len(body)):
        form = upload.FileForm(FORM)
        form.feed(body[:cut])
        form.feed(body[cut:])
        assert (form.finish(), form.data) == ({"purpose": "batch"}, data)
    with pytest.raises(RequestError, match="multipart"):
        upload.FileForm("application/json")


async def test_each_part_has_the_time_of_a_whole_body():
    async def send(pause_s):
        yield HEAD
        for _ in range(4):
            yield b"a" * (2**16 + 100)
            await asyncio.sleep(pause_s)
        yield TAIL

    async with serving(ScriptedService(body_timeout_s=0.6)) as api:
        await api.http.get("/v1/files")  # which makes the database
        began_at = time.monotonic()
        reply = await api.http.post("/v1/files", content=send(0.2), headers={"Content-Type": FORM})
        assert reply.status_code == 200 and time.monotonic() - began_at > 0.6


async def test_an_upload_stops_at_the_quota_and_gives_back_its_share():
    async with serving(ScriptedService(), store={"store_quota": 2**18}) as api, with_clients(api):
        with pytest.raises(openai.RateLimitError, match="store_quota"):
            await api.openai.files.create(file=b"a" * 2**19, purpose="batch")
        await api.openai.files.create(file=b"a" * 2**17, purpose="batch")


async def test_without_a_store_both_apis_say_so():
    async with serving(ScriptedService(), store={"store_url": "none"}) as api, with_clients(api):
        for call in (api.openai.files.create(file=b"a", purpose="batch"), api.openai.batches.list()):
            with pytest.raises(openai.BadRequestError, match="store_url=none"):
                await call
