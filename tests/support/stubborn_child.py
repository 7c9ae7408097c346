"""Stands in for both children of `stopline serve`. As the driver it never finishes draining."""

import subprocess
import sys
import time

from stopline.app.cli.serve.child import run_as_child
from stopline.app.ingress.service import CheckedModel
from stopline.deployments.messages import ModelInfo


def prepare(pipe, settings):
    info = ModelInfo(identity="", max_seq_len=64, vocab_size=64, eos_token_ids=())
    models = [CheckedModel(settings, info)]
    for message in (None, (models, None), models):
        pipe.send(message)


def drive(pipe):
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
    pipe.send(None)
    pipe.recv()
    pipe.send(None)
    time.sleep(60)


def work(pipe):
    if isinstance(first := pipe.recv(), tuple):
        prepare(pipe, first[0])
    else:
        drive(pipe)


if __name__ == "__main__":
    run_as_child(work)
