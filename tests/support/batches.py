"""Batch files, and batches through OpenAI's client."""

import asyncio
import json

ENDED = ("completed", "failed", "expired", "cancelled")


def line(custom_id, url="/v1/completions", **body):
    request = {"custom_id": custom_id, "method": "POST", "url": url, "body": body or {"prompt": "Hi"}}
    return json.dumps(request).encode() + b"\n"


def numbered(count):
    return b"".join(line(str(number)) for number in range(count))


def parse(data):
    return [json.loads(each) for each in data.splitlines()]


async def submit(client, data, endpoint="/v1/completions", window="24h", **options):
    file = await client.files.create(file=("in.jsonl", data), purpose="batch")
    return await client.batches.create(
        input_file_id=file.id, endpoint=endpoint, completion_window=window, **options
    )


async def follow(client, batch, until=lambda batch: batch.status in ENDED, every_s=0.02):
    while not until(batch := await client.batches.retrieve(batch.id)):
        assert batch.status not in ENDED, batch
        await asyncio.sleep(every_s)
    return batch


async def results(client, batch):
    """The ended batch, and the lines of its output file and of its error file."""
    batch = await follow(client, batch)
    file_ids = batch.output_file_id, batch.error_file_id
    return batch, *[parse((await client.files.content(each)).content) if each else [] for each in file_ids]
