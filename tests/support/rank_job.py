"""Runs under mpirun. Rank 0 saves what each job in a folder's jobs.json gave, as results.pt."""

import json
import os
import sys
import time
from pathlib import Path
from unittest import mock

import torch
from mpi4py import MPI

from stopline.deployments.engine.pytorch import runner
from stopline.deployments.engine.pytorch.runner import Runner
from stopline.deployments.engine.pytorch.runtime import context
from stopline.deployments.engine.pytorch.runtime.ranks import TorchRanks
from stopline.deployments.messages.errors import StartupError
from tests.support.adapters import run_mixes
from tests.support.tiny_models import make_spec, run_steps

WORLD = MPI.COMM_WORLD


def generate(folder):
    from benchmarks.architectures import ENGINE, MAX_SEQ_LEN, serve

    spec = make_spec(folder, MAX_SEQ_LEN, **ENGINE)
    model = runner.load_model(spec, WORLD)
    module = model.network.module
    holders = {getattr(each, "packed", each) for each in module.modules()}
    packed = sum(
        each.matrix.num_outputs * each.matrix.num_inputs for each in holders if hasattr(each, "matrix")
    )
    return {
        "answers": serve(model, spec) if WORLD.rank == 0 else Runner(model).follow(),
        "weight_bytes": WORLD.gather(model.weight_bytes),
        "held_bytes": WORLD.gather(2 * (packed + sum(each.numel() for each in module.parameters()))),
    }


def chat_about_pictures(folder):
    from tests.support.image_chats import ENGINE, serve_chats
    from tests.support.image_models import MAX_SEQ_LEN

    spec = make_spec(folder, MAX_SEQ_LEN, **ENGINE)
    model = runner.load_model(spec, WORLD)
    return serve_chats(model, spec) if WORLD.rank == 0 else Runner(model).follow()


def run(
    model, compilers, idle_s=0, collectives=None, generates=False, adapters=(), has_images=False, **engine
):
    if has_images:
        return chat_about_pictures(model)
    if generates:
        return generate(model)
    join = (lambda comm: TorchRanks(comm, collectives)) if collectives else context.join_ranks
    try:
        with (
            mock.patch.dict(os.environ, CC=compilers[WORLD.rank]),
            mock.patch.object(context, "join_ranks", join),
        ):
            model = runner.load_model(make_spec(model, **engine), WORLD)
    except StartupError as error:
        return {"errors": WORLD.gather(str(error))}
    logits = None
    started_s = time.process_time()
    if WORLD.rank == 0:
        time.sleep(idle_s)
        model.ranks.announce(b"awake")
    else:
        model.ranks.listen()
    idle_cpu_s = time.process_time() - started_s
    if WORLD.rank == 0:
        leader = Runner(model)
        logits = run_mixes(leader, adapters) if adapters else run_steps(leader)
        leader.close()
    else:
        Runner(model).follow()
    return {
        "idle_cpu_s": WORLD.gather(idle_cpu_s),
        "logits": logits,
        "description": model.description,
        "weight_bytes": WORLD.gather(model.weight_bytes),
        "block_bytes": WORLD.gather(model.block_bytes),
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    results = {name: run(**job) for name, job in json.loads((folder / "jobs.json").read_text()).items()}
    if WORLD.rank == 0:
        torch.save(results, folder / "results.pt")
