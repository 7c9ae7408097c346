"""What rounding costs in perplexity, and what llama.cpp's types cost on the same text.

python -m benchmarks.perplexity [--model ID] [--text FILE] [--llama-perplexity PROGRAM --ggufs FOLDER]
"""

import argparse
import math
import re
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import psutil
import torch
import torch.nn.functional as F

from benchmarks.peers import QUANTIZATIONS, find_gguf
from stopline.deployments.engine.pytorch.config import PyTorchConfig, PyTorchSpec
from stopline.deployments.engine.pytorch.kernels.cpu.library import load_library
from stopline.deployments.engine.pytorch.runner import load_model
from stopline.deployments.engine.scheduling.batch import Chunk
from stopline.deployments.messages.config import ModelConfig
from stopline.deployments.model.tokenizer.loading import load_tokenizer

_WINDOW = 512
# Each with the GGUF type that it is held against, if any.
_CASES = [
    *(({"quantization": ours}, theirs) for theirs, ours in QUANTIZATIONS.items()),
    ({"quantization": "bfloat16"}, None),
    ({"kv_cache_dtype": "float16"}, None),
]
_NUM_SCORED = _WINDOW // 2 - 1  # the end of each window, as llama-perplexity has it


def score(
    model: ModelConfig, settings: dict[str, str], windows: list[list[int]]
) -> tuple[float, torch.Tensor]:
    """The perplexity, and the likeliest token at each position."""
    engine = PyTorchConfig.model_validate({"engine": "pytorch", "device": "cpu", **settings})
    runner = load_model(PyTorchSpec(model=model, engine=engine, max_seq_len=_WINDOW, link_path=""))
    blocks = list(range(_WINDOW // runner.capacity.block_size))
    losses, choices = [], []
    for window in windows:
        logits = runner.forward([Chunk(window[:-1], 0, blocks, _NUM_SCORED)])
        losses.append(F.cross_entropy(logits, torch.tensor(window[-_NUM_SCORED:]), reduction="none"))
        choices.append(logits.argmax(1))
    return math.exp(torch.cat(losses).mean()), torch.cat(choices)


def score_peer(program: str, gguf: Path, text: str, num_windows: int) -> float:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        sizes = {"--ctx-size": _WINDOW, "--chunks": num_windows, "--threads": psutil.cpu_count(logical=False)}
        flags = [str(part) for pair in sizes.items() for part in pair]
        command = [program, "--model", str(gguf), "--file", file.name, "--no-escape", *flags]
        log = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True, errors="replace")
    return float(re.findall(r"PPL = ([\d.]+)", log)[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="default: the language reference that comes with Python")
    parser.add_argument("--windows", type=int, default=16, help=f"of {_WINDOW} tokens, spread over the text")
    parser.add_argument("--llama-perplexity", default="llama-perplexity")
    parser.add_argument("--ggufs", type=Path, help="a folder of MODEL-TYPE.gguf files")
    options = parser.parse_args()
    model = ModelConfig(model=options.model)
    tokenizer = load_tokenizer(model)
    ids = tokenizer.encode(options.text.read_text("utf-8") if options.text else "\n".join(topics.values()))
    # Both programs get the text of these excerpts, and cut it into windows themselves.
    starts = range(0, len(ids), max(_WINDOW, len(ids) // (options.windows + 1)))
    text = tokenizer.decode([token_id for start in starts for token_id in ids[start : start + _WINDOW]])
    ids = tokenizer.encode(text)
    windows = [ids[end - _WINDOW : end] for end in range(_WINDOW, len(ids), _WINDOW)][: options.windows]

    print(f"Over {len(windows) * _NUM_SCORED} tokens\n")
    print("| Setting | Perplexity | Likeliest token kept | llama.cpp |\n|---|---|---|---|")
    first_choices = None
    if library := load_library():
        library.has_bfloat16 = True  # emulated instructions are slow, but round alike
    for settings, gguf_type in _CASES:
        perplexity, choices = score(model, settings, windows)
        first_choices = choices if first_choices is None else first_choices
        cells = [
            *map("=".join, settings.items()),
            f"{perplexity:.3f}",
            f"{(choices == first_choices).float().mean():.1%}",
        ]
        if options.ggufs and gguf_type:
            gguf = find_gguf(options.ggufs, options.model, gguf_type)
            cells.append(f"{gguf_type}: {score_peer(options.llama_perplexity, gguf, text, len(windows)):.3f}")
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
