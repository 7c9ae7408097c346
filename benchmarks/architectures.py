"""Serves a tiny random checkpoint of every causal LM type in transformers, and compares the logprobs.

python -m benchmarks.architectures
python -m benchmarks.architectures --ranks 2 gpt_oss qwen3_5_text

Prompts go through the real scheduler together: in chunks, sharing a prefix, with guesses, preempted and
resumed. Then one goes alone.

Each type runs in a fork of this process. The exit status is 1 if any is wrong.
"""

import argparse
import asyncio
import contextlib
import logging
import multiprocessing
import os
import pickle
import random
import re
import signal
import sys
import tempfile
import traceback
import warnings
from collections import defaultdict
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from transformers import AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from benchmarks.tiny_configs import MAX_SEQ_LEN, VOCAB_SIZE, save_random_model
from stopline.deployments.engine.pytorch.backend import PyTorchBackend
from stopline.deployments.engine.pytorch.config import PyTorchConfig, PyTorchSpec
from stopline.deployments.engine.pytorch.kernels.cpu.library import load_library
from stopline.deployments.engine.pytorch.models.base import Model
from stopline.deployments.engine.pytorch.runner import Runner, load_model
from stopline.deployments.engine.pytorch.runtime import context
from stopline.deployments.engine.pytorch.runtime.ranks import Ranks
from stopline.deployments.messages import QueueKey, Sampling, SequenceRequest
from stopline.deployments.messages.config import ModelConfig
from stopline.deployments.messages.errors import StartupError, one_line
from stopline.deployments.model.files.sizes import read_sizes

TOLERANCE = 1e-3
ENGINE: dict[str, Any] = {"max_batch_size": 4, "max_batch_tokens": 50, "prompt_lookup_tokens": 3}
_TIMEOUT_S = 180


class PipeRanks(Ranks):
    """Two forked processes, which MPI cannot join."""

    size = local_size = 2

    def __init__(self, rank: int, pipe: Connection) -> None:
        self.rank = self.local_rank = rank
        self._pipe = pipe

    def exchange(self, value: Any) -> list[Any]:
        if self.rank == 0:
            self.announce(pickle.dumps(value))
            return [value, pickle.loads(self.listen())]
        first = pickle.loads(self.listen())
        self.announce(pickle.dumps(value))
        return [first, value]

    def announce(self, message: bytes) -> None:
        self._pipe.send_bytes(message)

    def listen(self) -> bytes:
        return self._pipe.recv_bytes()

    def sum(self, tensor: torch.Tensor) -> None:
        tensor += torch.from_numpy(self.exchange(tensor.numpy())[1 - self.rank])

    def share_columns(self, tensor: torch.Tensor, widths: Sequence[int]) -> torch.Tensor:
        return torch.cat([*map(torch.from_numpy, self.exchange(tensor.numpy()))], dim=-1)


Answer = tuple[
    list[int], list[float]
]  # all of a sequence's tokens, and the logprobs of those that were drawn


async def generate(backend: PyTorchBackend) -> list[Answer]:
    ids = random.Random(0).choices(range(3, VOCAB_SIZE), k=150)
    answers: list[Answer] = []

    def submit(prompt: list[int], **fields: Any) -> None:
        sampling = Sampling(seed=len(answers), logprobs=0)
        request = SequenceRequest(prompt_ids=prompt, max_tokens=8, sampling=sampling, **fields)
        backend.submit(len(answers), request)
        answers.append((prompt + request.output_ids, []))

    async def run(num_steps: int = sys.maxsize) -> None:
        while num_steps and backend.has_work:
            for output in (await backend.step()).outputs:
                answers[output.sequence][0].extend(output.token_ids)
                answers[output.sequence][1].extend(each.value for each in output.logprobs or [])
            num_steps -= 1

    # The second repeats itself, and so draws a guess. The last two share a prefix.
    for prompt in (ids[-1:], ids[-14:] + ids[-14:-9], ids[:101], ids[:90] + ids[-7:]):
        submit(prompt)
    await run(4)
    for _ in range(backend.scheduler.stats().running, ENGINE["max_batch_size"] + 1):
        submit(
            ids[-9:], output_ids=ids[:5], queue_key=QueueKey(priority=-1)
        )  # resumes, and the last one preempts
    await run()
    submit(ids[:120], output_ids=ids[120:125])
    await run()
    assert backend.scheduler.stats().preemptions
    return answers


def serve(model: Model, spec: PyTorchSpec) -> list[Answer]:
    with contextlib.closing(PyTorchBackend(model, spec)) as backend:
        return asyncio.run(generate(backend))


def load_reference(folder: Path) -> Any:
    return AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        use_kernels=False,
    ).requires_grad_(False)


def measure_error(reference: Any, results: list[Answer]) -> float:
    """The largest difference in a logprob."""
    # With longrope a token's logits depend on the length of the whole input.
    is_causal = "longrope" not in str(getattr(reference.config.get_text_config(), "rope_parameters", ""))
    errors = []
    for token_ids, found in results:
        for end, value in zip(range(len(token_ids) - 1, 0, -1), reversed(found), strict=False):
            if end == len(token_ids) - 1 or not is_causal:
                logits = reference(torch.tensor([token_ids[:end]]), use_cache=False).logits[0]
            errors.append(logits[end - 1].log_softmax(-1)[token_ids[end]] - value)
    return float(torch.stack(errors).abs().max())


def judge(model_type: str, folder: Path, num_ranks: int) -> tuple[str, str]:
    """A verdict and its reason."""
    try:
        save_random_model(model_type, folder)
        reference = load_reference(folder)
        assert reference(torch.tensor([[3, 4, 5]]), use_cache=False).logits.isfinite().all()
    except Exception as error:
        return "not built", f"{type(error).__name__}: {one_line(error)[:150]}"
    engine = PyTorchConfig(engine="pytorch", device="cpu", **ENGINE)
    spec = PyTorchSpec(
        model=ModelConfig(model=str(folder)),
        engine=engine,
        max_seq_len=MAX_SEQ_LEN,
        link_path="",
        vocab_size=read_sizes(folder).vocab_size or 0,
    )
    ranks = Ranks()
    if num_ranks == 2:
        ends = multiprocessing.Pipe()
        rank = int(os.fork() == 0)
        ends[1 - rank].close()
        ranks = PipeRanks(rank, ends[rank])
    try:
        with mock.patch.object(context, "join_ranks", lambda comm: ranks):
            model = load_model(spec)
        if ranks.rank > 0:
            Runner(model).follow()
    except StartupError as error:
        return "refused", re.sub(r"^.*?cannot serve \S+: |, by .*", "", str(error))
    finally:
        if ranks.rank > 0:
            os._exit(0)
    if model.vocab_size != spec.vocab_size:
        return "WRONG", f"it has {model.vocab_size} logits, but its config gives {spec.vocab_size} tokens"
    error = measure_error(reference, serve(model, spec))
    return ("match", "") if error < TOLERANCE else ("WRONG", f"by {error:.2g}")


def judge_in_fork(model_type: str, num_ranks: int) -> tuple[str, str]:
    ours, theirs = multiprocessing.Pipe()
    with tempfile.TemporaryDirectory() as folder:
        if (child := os.fork()) == 0:
            signal.alarm(_TIMEOUT_S)
            try:
                theirs.send(judge(model_type, Path(folder), num_ranks))
            except BaseException:
                theirs.send(("WRONG", traceback.format_exc(-2)))
            os._exit(0)
        theirs.close()
        os.waitpid(child, 0)
    try:
        return ours.recv()
    except EOFError:
        return "WRONG", "it crashed or hung"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("types", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--ranks", type=int, choices=[1, 2], default=1)
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
    transformers.logging.disable_progress_bar()
    logging.disable()
    warnings.simplefilter("ignore")
    load_library()
    with tempfile.TemporaryDirectory() as folder:
        judge("mixtral", Path(folder), 1)  # brings in what is imported on first use
    verdicts: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for model_type in arguments.types:
        verdict, reason = judge_in_fork(model_type, arguments.ranks)
        verdicts[verdict][reason].append(model_type)
        print(model_type, verdict, reason, file=sys.stderr, flush=True)
    print(f"transformers {transformers.__version__}, {len(arguments.types)} types, {arguments.ranks} rank(s)")
    for verdict, reasons in verdicts.items():
        print(f"\n{verdict}: {sum(map(len, reasons.values()))}")
        for reason, types in reasons.items():
            print(f"- {', '.join(types)}{': ' if reason else ''}{reason}")
    sys.exit("WRONG" in verdicts)


if __name__ == "__main__":
    main()
