"""Teaches SmolLM2-135M to answer briefly, by GRPO without clipping: rollouts, a gradient step, an update.

stopline serve --model HuggingFaceTB/SmolLM2-135M-Instruct --weights-root /tmp/run
python docs/examples/train.py /tmp/run
"""

import argparse
import json
import os
import shutil
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

QUESTIONS = ["What is a river?", "Why is the sky blue?", "Who was Mozart?", "What do bees eat?"]
SAMPLES, MAX_TOKENS = 6, 24

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("folder", type=Path, help="where to save, under the server's weights_root")
parser.add_argument("--url", default="http://127.0.0.1:8000")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--rounds", type=int, default=6)
options = parser.parse_args()


def post(path, **body):
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get("STOPLINE_API_KEY"):
        headers["Authorization"] = f"Bearer {key}"
    request = urllib.request.Request(options.url + path, json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request) as reply:
        return json.load(reply)


def roll_out(question, seed):
    return post(
        "/v1/chat/completions",
        messages=[{"role": "user", "content": question}],
        n=SAMPLES,
        max_tokens=MAX_TOKENS,
        seed=seed,
        logprobs=True,
        logprobs_mode="processed_logprobs",
        return_token_ids=True,
    )


def reward(choice):
    """Something for ending a sentence early, and more for then stopping."""
    first, stop, _ = choice["message"]["content"].partition(".")
    return 0.5 * bool(stop and len(first.split()) > 2) + 0.5 * (choice["finish_reason"] == "stop")


def score(model, prompt, answers):
    """The trainer's logprobs of each answer's tokens. The answers share one pass over their prompt."""
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(prompt[-1:] + each) for each in answers], True)
    cache = model.model(torch.tensor([prompt[:-1]]), use_cache=True).past_key_values
    cache.batch_repeat_interleave(len(answers))
    logits = model(ids[:, :-1], past_key_values=cache).logits
    logprobs = logits.log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]
    return [row[: len(answer)] for row, answer in zip(logprobs, answers, strict=True)]


def learn_from(model, group):
    """Adds one question's gradient. Returns its mean reward, and how far the server's logprobs were off."""
    choices = group["choices"]
    rewards = torch.tensor([reward(choice) for choice in choices])
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    ours = score(model, group["prompt_token_ids"], [choice["token_ids"] for choice in choices])
    served = torch.tensor([token["logprob"] for choice in choices for token in choice["logprobs"]["content"]])
    loss = -sum(advantage * each.sum() for advantage, each in zip(advantages, ours, strict=True))
    (loss / len(served)).backward()
    return rewards.mean().item(), (torch.cat(ours) - served).abs().mean().item()


model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
optimizer = torch.optim.Adam(model.parameters(), lr=5e-5, fused=True)
for step in range(1, options.rounds + 1):
    with ThreadPoolExecutor() as pool:
        groups = list(pool.map(roll_out, QUESTIONS, [step] * len(QUESTIONS)))
    mean_reward, gap = torch.tensor([learn_from(model, group) for group in groups]).mean(0)
    optimizer.step()
    optimizer.zero_grad()

    checkpoint = options.folder.resolve() / f"step-{step}"
    model.save_pretrained(checkpoint)
    started = time.perf_counter()
    post("/update_weights_from_disk", model_path=str(checkpoint), weight_version=str(step))
    version, [first, *_] = groups[0]["weight_version"], groups[0]["choices"]
    print(
        f"version {version}: reward {mean_reward:.2f}, logprobs {gap:.4f} off the trainer's, "
        f"update {time.perf_counter() - started:.1f} s, {first['message']['content']!r}"
    )
    shutil.rmtree(checkpoint.with_name(f"step-{step - 1}"), ignore_errors=True)
