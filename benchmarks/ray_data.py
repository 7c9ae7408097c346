"""Runs the manual's Ray Data example against the real graph, on the simulated engine."""

import os
import runpy
import time
from pathlib import Path

from stopline.app.cli.local_ray import LOCAL_ENVIRONMENT
from tests.support.cluster import running_cluster

EXAMPLE = Path(__file__).parents[1] / "docs/examples/ray_data.py"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NUM_ROWS = 2000


def main() -> None:
    os.environ.update(LOCAL_ENVIRONMENT)
    import ray
    from ray import serve

    from stopline import build

    with running_cluster():
        serve.run(
            build({"model": MODEL, "engine": "simulated", "placement": "colocated", "max_seq_len": 2048})
        )
        prompts = [f"Question {number}" for number in range(NUM_ROWS)] + ["long " * 9999]
        dataset = ray.data.from_items([{"prompt": each} for each in prompts], override_num_blocks=4)
        started_at = time.perf_counter()
        rows = runpy.run_path(str(EXAMPLE))["answer"](dataset, max_tokens=8).take_all()
        elapsed_s = time.perf_counter() - started_at
    assert sorted(row["prompt"] for row in rows) == sorted(prompts)
    assert all(bool(row["error"]) == row["prompt"].startswith("long") != bool(row["answer"]) for row in rows)
    print(
        f"{NUM_ROWS} answers and one refusal in {elapsed_s:.0f} s, the start of Ray Data's workers included"
    )


if __name__ == "__main__":
    main()
