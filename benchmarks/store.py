"""Kills a real server under a background stream, and measures what storing responses costs.

python -m benchmarks.store survive [FLAGS OF stopline serve]
python -m benchmarks.store cost --engine simulated --simulated-profile instant
"""

import argparse
import contextlib
import os
import sqlite3
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import httpx
import openai
import psutil

from benchmarks.servers import Command, Server, running, stopline
from tests.support.cluster import free_port

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NUM_TOKENS, NUM_TURNS, NUM_TIMINGS = 300, 200, 100
STORY: dict[str, Any] = {
    "input": "Tell me a long story.",
    "max_output_tokens": NUM_TOKENS,
    "extra_body": {"seed": 1, "ignore_eos": True},
}


def connect(server: Server) -> openai.OpenAI:
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")


class Reader:
    """A client that asks again from its last event, whatever has broken."""

    def __init__(self, client: openai.OpenAI) -> None:
        self._client = client
        self.id = client.responses.create(background=True, **STORY).id
        self.events: list[Any] = []

    @property
    def text(self) -> str:
        return "".join(each.delta for each in self.events if each.type == "response.output_text.delta")

    def read(self, num_characters: float = float("inf")) -> float:
        """Hangs up once it has that many. Returns the longest wait for an event."""
        longest_s, last_at = 0.0, time.perf_counter()
        while time.perf_counter() < last_at + 300:
            after = self.events[-1].sequence_number if self.events else -1
            with (
                contextlib.suppress(openai.APIError, httpx.TransportError),
                self._client.responses.retrieve(self.id, stream=True, starting_after=after) as stream,
            ):
                for event in stream:
                    self.events.append(event)
                    longest_s, last_at = max(longest_s, time.perf_counter() - last_at), time.perf_counter()
                    if len(self.text) >= num_characters:
                        break
                return longest_s
            time.sleep(0.2)
        raise SystemExit("the stream did not go on")

    def is_running(self) -> bool:
        return self._client.responses.retrieve(self.id).status == "in_progress"


def kill(server: Server, title: str = "") -> None:
    """Those of the server's own processes whose command line has `title`."""
    family = [server.process, *server.process.children(recursive=True)]
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            if title in " ".join(process.cmdline()):
                process.kill()


def survive(command: Command) -> None:
    port = free_port()
    with running(command, MODEL, port=port) as server:
        client = connect(server)
        expected = client.responses.create(**STORY)
        step = len(expected.output_text) // 6
        reader = Reader(client)
        reader.read(step)
        reader.read(len(reader.text) + 1)
        assert reader.is_running()
        kill(server, "ServeReplica:default:Ingress")
        print(f"The ingress was killed: a pause of {reader.read(len(reader.text) + 2 * step):.1f} s")
        assert reader.is_running()
        kill(server)
    with running(command, MODEL, port=port) as server:
        print(f"Every process was killed: a pause of {reader.read():.1f} s once the server was back")
        assert client.responses.retrieve(expected.id) == expected
        assert [each.sequence_number for each in reader.events] == list(range(len(reader.events)))
        assert reader.text == reader.events[-1].response.output_text == expected.output_text
        print(f"All {len(reader.events)} events came once, and the text is that of an unbroken answer.")


def cost(command: Command, folder: Path) -> None:
    with running(command, MODEL) as server, httpx.Client(base_url=server.url) as http:

        def respond(**fields: object) -> tuple[str, float]:
            started = time.perf_counter()
            body = {"input": "Go on with the story, please.", "max_output_tokens": 16, "ignore_eos": True}
            reply = http.post("/v1/responses", json=body | fields, timeout=60).raise_for_status()
            return reply.json()["id"], time.perf_counter() - started

        print(f"The first stored response: {respond()[1]:.2f} s")
        last, sizes = None, []
        for turn in range(1, NUM_TURNS + 1):
            last, _ = respond(previous_response_id=last)
            if turn % (NUM_TURNS // 4) == 0:
                sizes.append(f"{_measure_database(folder) // 1024} KiB at {turn}")
        print("A chain of turns:", ", ".join(sizes))
        pairs = [(respond(store=False)[1], respond()[1]) for _ in range(NUM_TIMINGS)]
        plain_s, stored_s = map(statistics.median, zip(*pairs, strict=True))
        print(f"Median of a response: {1000 * plain_s:.1f} ms unstored, {1000 * stored_s:.1f} ms stored")


def _measure_database(folder: Path) -> int:
    with contextlib.closing(sqlite3.connect(folder / "stopline/store.db")) as database:
        return database.execute(
            "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        ).fetchone()[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("what", choices=["survive", "cost"])
    arguments, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_DATA_HOME"] = folder
        if arguments.what == "survive":
            survive(stopline(MODEL, *flags))
        else:
            cost(stopline(MODEL, *flags), Path(folder))


if __name__ == "__main__":
    main()
