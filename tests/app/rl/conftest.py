import gc
import shutil
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.checkpoints import retrain
from tests.support.local_fleet import serving_fleet

PROMPT = [*range(270, 290)] * 2
LENGTH = 24


@pytest.fixture(scope="package")
def run(babbler, tmp_path_factory):
    """A trainer's folder, with checkpoints `a` and `b`, and each version's greedy answer by transformers."""
    root = tmp_path_factory.mktemp("run")
    folders = {"default": babbler, "a": retrain(babbler, root / "a", 1), "b": retrain(babbler, root / "b", 2)}
    answers = {}
    for name, folder in folders.items():
        model, ids = AutoModelForCausalLM.from_pretrained(folder), list(PROMPT)
        with torch.no_grad():
            for _ in range(LENGTH):
                ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
        answers[name] = ids[len(PROMPT) :]
    assert len({tuple(each[:4]) for each in answers.values()}) == 3

    def copy(name, source="a"):
        return shutil.copytree(root / source, root / name, dirs_exist_ok=True)

    gc.freeze()  # as a rank does
    yield SimpleNamespace(root=root, answers=answers, copy=copy)
    gc.unfreeze()


@pytest.fixture
async def open_fleet(babbler, run):
    """Gives fleets whose `ask` holds each answer to the version that it names."""

    async def open_fleet(num_groups=1, **settings):
        opening = serving_fleet(babbler, num_groups, weights_root=str(run.root), **settings)
        fleet = await opening.__aenter__()
        opened.append(opening)

        async def complete(**fields):
            body = {"prompt": PROMPT, "max_tokens": LENGTH, "temperature": 0, "ignore_eos": True, **fields}
            reply = await fleet.http.post("/v1/completions", json=body | {"return_token_ids": True})
            return reply.raise_for_status().json()

        async def ask(**fields):
            reply = await complete(**fields)
            for choice in reply["choices"]:
                assert choice["token_ids"][:LENGTH] == run.answers[reply["weight_version"]]
            return reply["weight_version"]

        async def update(path, version=None, **fields):
            body = {"model_path": str(path), "weight_version": version or str(path), **fields}
            return await fleet.http.post("/update_weights_from_disk", json=body)

        async def post(path):
            return (await fleet.http.post(path)).raise_for_status()

        fleet.complete, fleet.ask, fleet.update, fleet.post = complete, ask, update, post
        return fleet

    opened = []
    yield open_fleet
    for opening in opened:
        await opening.__aexit__(None, None, None)
