"""The time of a weight update and of a wake-up, as shares of the same server's start.

    python -m benchmarks.weights [--model ID] [flags of stopline serve]

Each is timed until the first answer after it. The checkpoints are the model's own, with one matrix moved.
"""

import argparse
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import httpx
from safetensors.torch import load_file, save_file

from benchmarks.servers import running, stopline
from stopline.deployments.messages.config import ModelConfig
from stopline.deployments.model.files.locating import list_weight_files, locate

TARGET = 0.2
HELLO = {
    "messages": [{"role": "user", "content": "Hello"}],
    "max_tokens": 1,
    "logprobs": True,
    "temperature": 0,
}


def save_checkpoint(base: Path, folder: Path, step: int) -> None:
    folder.mkdir()
    for name in list_weight_files(base):
        if name.endswith(".json"):
            shutil.copy(base / name, folder)
        elif (base / name).is_file():
            tensors = load_file(base / name)
            moved = next(key for key, each in tensors.items() if each.ndim > 1 and each.is_floating_point())
            save_file(tensors | {moved: tensors[moved] * (1 + step / 16)}, folder / name, {"format": "pt"})


def time_to_answer(client: httpx.Client, path: str, body: object = None) -> tuple[float, str, float]:
    """The seconds, and the answer's version and logprob."""
    started = time.perf_counter()
    client.post(path, json=body).raise_for_status()
    reply = client.post("/v1/chat/completions", json=HELLO).raise_for_status().json()
    [token] = reply["choices"][0]["logprobs"]["content"]
    return time.perf_counter() - started, reply["weight_version"], token["logprob"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--updates", type=int, default=3)
    arguments, flags = parser.parse_known_args()
    base = locate(ModelConfig(model=arguments.model), weights=True)
    with (
        tempfile.TemporaryDirectory() as root,
        running(stopline(arguments.model, "--weights-root", root, *flags), arguments.model) as server,
        httpx.Client(base_url=server.url, timeout=3600) as client,
    ):
        updates, logprobs = [], set()
        for step in range(1, arguments.updates + 1):
            save_checkpoint(base, Path(root, str(step)), step)
            body = {"model_path": str(step), "weight_version": str(step)}
            seconds, version, logprob = time_to_answer(client, "/update_weights_from_disk", body)
            if version != str(step) or logprob in logprobs:
                raise SystemExit(f"update {step} did not take effect")
            updates.append(seconds)
            logprobs.add(logprob)
        times = {"update": statistics.median(updates)}
        for level in (1, 2):
            client.post(f"/sleep?level={level}").raise_for_status()
            times[f"wake-up from level {level}"] = time_to_answer(client, "/wake_up")[0]
    print(f"start: {server.start_s:.1f} s")
    for name, seconds in times.items():
        print(f"{name}: {seconds:.2f} s, {seconds / server.start_s:.3f} of a start")
    if times["update"] > TARGET * server.start_s:
        raise SystemExit(f"an update should take at most {TARGET} of a start")


if __name__ == "__main__":
    main()
