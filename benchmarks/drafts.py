"""What `draft_model` gains on the engine alone, and whether it changes an answer.

python -m benchmarks.drafts [--model ID] [--draft-model ID]
"""

import argparse
import asyncio
import time

from benchmarks.load import ratios, spread
from stopline.deployments.engine.pytorch.backend import PyTorchBackend
from stopline.deployments.engine.pytorch.config import PyTorchConfig, PyTorchSpec
from stopline.deployments.engine.pytorch.runner import load_model
from stopline.deployments.messages import Sampling, SequenceRequest
from stopline.deployments.messages.config import ModelConfig
from stopline.deployments.model.tokenizer.loading import load_tokenizer

PROSE = [
    "Explain why the seasons change.",
    "Write a story about a lighthouse keeper.",
    "Describe how bread is made.",
    "Write a letter that thanks a teacher.",
]
CODE = [
    "Write a Python function that merges two sorted lists.",
    "Write binary search in C.",
    "Write a JavaScript class for a queue.",
    "Write a Python function that counts the words in a file.",
]


async def generate(backend: PyTorchBackend, requests: list[SequenceRequest]) -> tuple[list[list[int]], float]:
    """The answers, and the seconds that they took with their prompts."""
    started = time.perf_counter()
    answers: list[list[int]] = [[] for _ in requests]
    for index, request in enumerate(requests):
        backend.submit(index, request)
    while backend.has_work:
        for output in (await backend.step()).outputs:
            answers[output.sequence] += output.token_ids
    return answers, time.perf_counter() - started


async def compare(spec: PyTorchSpec, options: argparse.Namespace) -> None:
    model, tokenizer = load_model(spec), load_tokenizer(spec.model)
    drafting = PyTorchBackend(model, spec)
    model.drafter = None
    plain = PyTorchBackend(model, spec)

    def make_request(text: str, max_tokens: int, seed: int) -> SequenceRequest:
        chat = [{"role": "system", "content": "Help."}, {"role": "user", "content": text}]
        ids = tokenizer.encode(
            tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        )
        sampling = Sampling(temperature=options.temperature, seed=seed)
        return SequenceRequest(prompt_ids=ids, max_tokens=max_tokens, sampling=sampling)

    await generate(drafting, [make_request("Hello", 8, 0)])  # warms up
    print("| Clients | Text | With a draft model over without | Tokens a second |\n|---|---|---|---|")
    for num_clients in options.clients:
        kinds = {"prose": PROSE, "code": CODE} if num_clients == 1 else {"both": PROSE + CODE}
        max_tokens = options.tokens if num_clients == 1 else options.tokens // 4
        for kind, texts in kinds.items():
            rates: dict[PyTorchBackend, list[float]] = {drafting: [], plain: []}
            for first in range(options.rounds):
                places = range(first, first + num_clients)
                requests = [make_request(texts[i % len(texts)], max_tokens, i) for i in places]
                answers = []
                for backend, column in rates.items():
                    answer, seconds = await generate(backend, requests)
                    answers.append(answer)
                    column.append(num_clients * max_tokens / seconds)
                if answers[0] != answers[1]:
                    raise SystemExit("The draft model changed an answer.")
            figures = [spread(ratios(*rates.values())), ", ".join(spread(each, 1) for each in rates.values())]
            print(f"| {num_clients} | {kind} | {' | '.join(figures)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--tokens", type=int, default=64, help="for one client; several get a quarter each")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    # The two backends take turns with one cache, so neither may keep prefixes in it.
    engine = PyTorchConfig(
        engine="pytorch", device="cpu", draft_model=options.draft_model, prefix_caching=False
    )
    model = ModelConfig(model=options.model)
    asyncio.run(compare(PyTorchSpec(model=model, engine=engine, max_seq_len=1024, link_path=""), options))


if __name__ == "__main__":
    main()
