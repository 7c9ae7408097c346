"""Asks an image-text model about a picture over two turns, and compares with transformers' greedy answers.

python -m benchmarks.images
python -m benchmarks.images --model FOLDER --image photo.jpg

Both sides compute in float32. The exit status is 1 if a token differs.
"""

import argparse
import asyncio
import base64
import io
import sys
import time
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from stopline.deployments.engine.pytorch.backend import PyTorchBackend
from stopline.deployments.engine.pytorch.config import PyTorchConfig, PyTorchSpec
from stopline.deployments.engine.pytorch.runner import load_model
from stopline.deployments.messages import ChatPrompt, ImagePart, Request, Sampling
from stopline.deployments.messages.config import Limits, ModelConfig, StopConfig
from stopline.deployments.model.files.locating import locate
from stopline.deployments.model.info import inspect_model
from stopline.deployments.preprocess.preparer import Preparer

QUESTIONS = ("What shapes and colours do you see?", "Which of them is on the left?")
MAX_TOKENS = 24


def draw() -> bytes:
    """Wide, so that a model which cuts pictures into tiles makes few."""
    picture, file = Image.new("RGB", (800, 200), "white"), io.BytesIO()
    pen = ImageDraw.Draw(picture)
    pen.ellipse((60, 30, 200, 170), fill="red")
    pen.rectangle((560, 40, 700, 160), fill="blue")
    picture.save(file, "PNG")
    return file.getvalue()


async def ask_ours(model: ModelConfig, data: bytes) -> list[tuple[list[int], str, float, int]]:
    """For each turn: the answer's ids and text, the seconds to its first token, and the tokens cached."""
    info = inspect_model(model)
    preparer = Preparer(model, info, StopConfig(), Limits())
    engine = PyTorchConfig(engine="pytorch", device="cpu")
    spec = PyTorchSpec(model=model, engine=engine, max_seq_len=info.max_seq_len, link_path="")
    backend = PyTorchBackend(load_model(spec), spec)
    image = ImagePart(url=f"data:;base64,{base64.b64encode(data).decode()}", kind="image", field="image")
    messages: list[dict[str, Any]] = []
    turns = []
    for number, question in enumerate(QUESTIONS):
        messages.append({"role": "user", "content": question if number else [image, question]})
        started_s = time.perf_counter()
        prompts, greedy = [ChatPrompt(messages=messages)], Sampling(temperature=0)
        job = preparer.prepare(Request(id="", arrived_at=0, prompts=[*prompts], sampling=greedy))
        backend.submit(number, job.sequence(job.prompts[0], [], MAX_TOKENS))
        ids, first_s, num_cached, is_finished = [], 0.0, 0, False
        while not is_finished:
            for output in (await backend.step()).outputs:
                if output.failure:
                    sys.exit(output.failure.message)
                if output.admission:
                    first_s, num_cached = time.perf_counter() - started_s, output.admission.cached_tokens
                ids += output.token_ids
                is_finished = output.finished
        text = preparer.detokenize(ids).strip()
        turns.append((ids, text, first_s, num_cached))
        messages.append({"role": "assistant", "content": text})
    backend.close()
    return turns


def ask_transformers(folder: Path, data: bytes, replies: list[str]) -> list[list[int]]:
    processor = AutoProcessor.from_pretrained(folder, backend="pil")
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    image = {"type": "image", "image": Image.open(io.BytesIO(data))}
    messages: list[Any] = []
    answers = []
    for question, reply in zip(QUESTIONS, replies, strict=True):
        text = {"type": "text", "text": question}
        messages.append({"role": "user", "content": [text] if messages else [image, text]})
        inputs = processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        output = model.generate(**inputs, max_new_tokens=MAX_TOKENS, do_sample=False)
        answers.append(output[0, inputs["input_ids"].shape[1] :].tolist())
        messages.append({"role": "assistant", "content": [{"type": "text", "text": reply}]})
    return answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--image", type=Path, help="instead of a drawing of two shapes")
    arguments = parser.parse_args()
    model = ModelConfig(model=arguments.model)
    data = arguments.image.read_bytes() if arguments.image else draw()
    turns = asyncio.run(ask_ours(model, data))
    expected = ask_transformers(locate(model, weights=True), data, [text for _, text, _, _ in turns])
    for number, ((ids, text, first_s, num_cached), theirs) in enumerate(zip(turns, expected, strict=True)):
        verdict = "the same as transformers'" if ids == theirs else f"DIFFERS: {ids} against {theirs}"
        print(f"turn {number + 1}: {text!r}\n  {len(ids)} tokens, {verdict}")
        print(f"  first token after {first_s:.2f} s, with {num_cached} tokens cached")
    print(f"the second turn's wait is {turns[1][2] / turns[0][2]:.3f} of the first's")
    sys.exit([ids for ids, *_ in turns] != expected)


if __name__ == "__main__":
    main()
