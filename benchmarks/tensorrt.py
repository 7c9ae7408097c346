"""The graph on TensorRT-LLM beside a bare `LLM`, on the same prompts. Other flags go to `stopline serve`."""

import argparse
import asyncio
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import servers
from benchmarks.load import fresh_words, ratios, run_clients, spread
from stopline.app.cli.main import given_settings, parse
from stopline.app.graph.settings import Settings
from stopline.deployments.engine.mpi.group import make_spec
from stopline.deployments.engine.tensorrt import launch
from stopline.deployments.messages.config import ModelConfig
from stopline.deployments.model.info import inspect_model
from stopline.deployments.model.tokenizer.loading import load_tokenizer

# Only Stopline has a use for these, so what they cost counts against it.
_OURS_ALONE = {"enable_iter_perf_stats": False, "guided_decoding_backend": None}


@dataclass(frozen=True)
class Round:
    """Each client sends its next prompt as soon as it has its answer."""

    prompts: list[str]
    num_clients: int
    max_tokens: int


@dataclass(frozen=True)
class Timing:
    tokens_per_s: float
    first_token_ms: float


def summarize(each: Round, counts: list[int], waits_s: list[float], seconds: float) -> Timing:
    if set(counts) != {each.max_tokens}:
        raise SystemExit(f"an answer ended after {min(counts)} tokens: lower the lengths")
    return Timing(sum(counts) / seconds, statistics.median(waits_s) * 1e3)


def measure_bare(settings: Settings, rounds: list[Round]) -> list[Timing]:
    """Ids in and ids out. Runs in a process of its own, whose end frees the GPUs."""
    from tensorrt_llm import SamplingParams

    from stopline.deployments.engine.tensorrt.llm.client import start_llm

    model, engine = settings.part(ModelConfig), settings.backend_part()
    info, tokenizer = inspect_model(model), load_tokenizer(model)
    launch.fetch_weights(model, engine)
    if engine.prebuilt_folder is None:
        engine = engine.model_copy(update={"tensorrt_args": engine.tensorrt_args | _OURS_ALONE})
    llm = start_llm(make_spec(model, engine, info.max_seq_len, info.vocab_size, Path()))

    async def run(each: Round) -> Timing:
        waiting, counts, waits_s = iter([tokenizer.encode(prompt) for prompt in each.prompts]), [], []
        fields = {"max_tokens": each.max_tokens, "end_id": 0, "ignore_eos": True, "detokenize": False}

        async def client() -> None:
            for prompt_ids in waiting:
                sent_at = time.perf_counter()
                result = llm.generate_async(prompt_ids, SamplingParams(**fields), streaming=True)
                await anext(aiter(result))
                waits_s.append(time.perf_counter() - sent_at)
                async for _ in result:
                    pass
                counts.append(len(result.outputs[0].token_ids))

        started = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(each.num_clients)))
        return summarize(each, counts, waits_s, time.perf_counter() - started)

    async def run_all() -> list[Timing]:
        return [await run(each) for each in rounds]

    try:
        return asyncio.run(run_all())
    finally:
        llm.shutdown()


def measure_graph(url: str, each: Round) -> Timing:
    """Text in and streamed text out, over HTTP, with a stop string to watch for."""
    body: dict[str, Any] = {"max_tokens": each.max_tokens, "temperature": 0, "ignore_eos": True}
    body |= {"stop": "\u2603\u2603", "skip_special_tokens": False, "stream_options": {"include_usage": True}}
    bodies = [body | {"prompt": prompt} for prompt in each.prompts]
    replies, seconds = asyncio.run(run_clients(f"{url}/v1/completions", bodies, each.num_clients))
    counts = [reply.usage["completion_tokens"] for reply in replies]
    return summarize(each, counts, [reply.first_token_s for reply in replies], seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", required=True, help="one with a chat template")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 64])
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--output-tokens", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=3)
    options, flags = parser.parse_known_args()
    flags += ["--engine", "tensorrt"]
    settings = Settings.parse(given_settings(parse(["serve", "--model", options.model, *flags])))
    rounds = [
        Round([fresh_words(options.prompt_tokens) for _ in range(2 * count)], count, options.output_tokens)
        for count in options.clients
        for _ in range(1 + options.repeats)  # the first warms up
    ]

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        bare = process.submit(measure_bare, settings, rounds).result()
    with servers.running(servers.stopline(options.model, *flags), settings.model_names[0]) as server:
        graph = [measure_graph(server.url, each) for each in rounds]

    for start in range(0, len(rounds), 1 + options.repeats):
        print(f"\n{rounds[start].num_clients} client(s)")
        for name, label in (("tokens_per_s", "tokens a second"), ("first_token_ms", "first token, ms")):
            ours, theirs = (
                [getattr(each, name) for each in side[start + 1 :][: options.repeats]]
                for side in (graph, bare)
            )
            ratio = spread(ratios(ours, theirs), 3)
            print(f"  {label:<16} graph {spread(ours, 1)}  bare {spread(theirs, 1)}  ratio {ratio}")


if __name__ == "__main__":
    main()
