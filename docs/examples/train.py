"""Teaches SmolLM2-135M to avoid the letter e, by GRPO without clipping: rollouts, a gradient step, an update.

stopline serve --model HuggingFaceTB/SmolLM2-135M-Instruct --weights-root /tmp/run
python docs/examples/train.py /tmp/run
"""

import argparse
import json
import os
import shutil
import time
import urllib.request
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

PROMPTS = ["A river is", "My dog is"]  # equally long, so that they need no padding
SAMPLES, MAX_TOKENS = 12, 8

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("folder", type=Path, help="where to save, under the server's weights_root")
parser.add_argument("--url", default="http://127.0.0.1:8000")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--rounds", type=int, default=5)
options = parser.parse_args()


def post(path, **body):
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get("STOPLINE_API_KEY"):
        headers["Authorization"] = f"Bearer {key}"
    request = urllib.request.Request(options.url + path, json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request) as reply:
        return json.load(reply)


def roll_out(seed):
    return post(
        "/v1/completions",
        prompt=PROMPTS,
        n=SAMPLES,
        max_tokens=MAX_TOKENS,
        ignore_eos=True,
        seed=seed,
        logprobs=0,
        logprobs_mode="processed_logprobs",
        return_token_ids=True,
    )


def reward(text):
    return sum(word.isalpha() and "e" not in word.lower() for word in text.split()) / MAX_TOKENS


def score(model, choices):
    """The trainer's own logprobs of the answers' tokens."""
    prompts = [choice["prompt_token_ids"] for choice in choices[::SAMPLES]]
    ids = torch.tensor([prompts[choice["index"] // SAMPLES] + choice["token_ids"] for choice in choices])
    logits = model(ids[:, :-1], logits_to_keep=MAX_TOKENS, use_cache=False).logits
    return logits.log_softmax(-1).gather(-1, ids[:, -MAX_TOKENS:, None])[..., 0]


model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-4, fused=True)
for step in range(1, options.rounds + 1):
    rollouts = roll_out(seed=step)
    choices = rollouts["choices"]
    rewards = torch.tensor([reward(choice["text"]) for choice in choices]).view(-1, SAMPLES)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    logprobs = score(model, choices)
    served = torch.tensor([choice["logprobs"]["token_logprobs"] for choice in choices])
    (-advantages.view(-1, 1) * (logprobs - served).exp()).mean().backward()
    optimizer.step()
    optimizer.zero_grad()

    checkpoint = options.folder.resolve() / f"step-{step}"
    model.save_pretrained(checkpoint)
    started = time.perf_counter()
    post("/update_weights_from_disk", model_path=str(checkpoint), weight_version=str(step))
    print(
        f"version {rollouts['weight_version']}: reward {rewards.mean():.2f}, "
        f"logprobs within {(logprobs - served).abs().max():.4f} of the trainer's, "
        f"update {time.perf_counter() - started:.1f} s, {PROMPTS[0] + choices[0]['text']!r}"
    )
    shutil.rmtree(checkpoint.with_name(f"step-{step - 1}"), ignore_errors=True)
