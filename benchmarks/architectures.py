"""Serves a tiny random checkpoint of every causal LM type in transformers, and compares the logprobs.

python -m benchmarks.architectures
python -m benchmarks.architectures --ranks 2 gpt_oss qwen3_5_text

Prompts that share a prefix go through the real scheduler, together and in chunks, and then one goes alone.
Each type runs in a fork of this process. The exit status is 1 if any is wrong.
"""

import argparse
import asyncio
import logging
import multiprocessing
import os
import pickle
import random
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
from stopline.deployments.config import ModelConfig
from stopline.deployments.engine.pytorch import site
from stopline.deployments.engine.pytorch.backend import PyTorchBackend
from stopline.deployments.engine.pytorch.batch import Model
from stopline.deployments.engine.pytorch.config import PyTorchConfig, PyTorchSpec
from stopline.deployments.engine.pytorch.general import model as general  # noqa: F401 (before the forks)
from stopline.deployments.engine.pytorch.native.library import load_library
from stopline.deployments.engine.pytorch.ranks import Ranks
from stopline.deployments.engine.pytorch.runner import load_model
from stopline.deployments.errors import StartupError, one_line
from stopline.deployments.messages import Sampling, SequenceRequest

TOLERANCE = 1e-3
ENGINE: dict[str, Any] = {"max_batch_size": 4, "max_batch_tokens": 50}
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

    join_columns = share_columns


async def generate(backend: PyTorchBackend, prompts: list[list[int]]) -> list[tuple[list[int], list[float]]]:
    """Each sequence's tokens, and the logprobs of those that were drawn."""
    results: list[tuple[list[int], list[float]]] = [(list(prompt), []) for prompt in prompts]
    for index, prompt in enumerate(prompts):
        sampling = Sampling(seed=index, logprobs=0)
        backend.submit(index, SequenceRequest(prompt_ids=prompt, max_tokens=5, sampling=sampling))
    while backend.scheduler.has_work:
        for output in (await backend.step()).outputs:
            results[output.sequence][0].extend(output.token_ids)
            results[output.sequence][1].extend(each.value for each in output.logprobs or [])
    return results


def serve(model: Model, spec: PyTorchSpec) -> list[tuple[list[int], list[float]]]:
    backend = PyTorchBackend(model, spec)
    ids = random.Random(0).choices(range(3, VOCAB_SIZE), k=150)
    results = asyncio.run(generate(backend, [ids[-1:], ids[-19:], ids[:101], ids[:90] + ids[-7:]]))
    results += asyncio.run(generate(backend, [ids[:120]]))
    backend.close()
    return results


def load_reference(folder: Path) -> Any:
    return AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        use_kernels=False,
    ).requires_grad_(False)


def measure_error(reference: Any, results: list[tuple[list[int], list[float]]]) -> float:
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
        model=ModelConfig(model=str(folder)), engine=engine, max_seq_len=MAX_SEQ_LEN, link_path=""
    )
    ranks = Ranks()
    if num_ranks == 2:
        ends = multiprocessing.Pipe()
        rank = int(os.fork() == 0)
        ends[1 - rank].close()
        ranks = PipeRanks(rank, ends[rank])
    try:
        with mock.patch.object(site, "join_ranks", lambda comm: ranks):
            model = load_model(spec)
        if ranks.rank > 0:
            model.follow()
    except StartupError as error:
        return "refused", str(error).replace(model_type, "it").rpartition("serve it: ")[2]
    finally:
        if ranks.rank > 0:
            os._exit(0)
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
    print(f"transformers {transformers.__version__}, {len(arguments.types)} types, {arguments.ranks} rank(s)")
    for verdict, reasons in verdicts.items():
        print(f"\n{verdict}: {sum(map(len, reasons.values()))}")
        for reason, types in reasons.items():
            print(f"- {', '.join(types)}{': ' if reason else ''}{reason}")
    sys.exit("WRONG" in verdicts)


if __name__ == "__main__":
    main()
