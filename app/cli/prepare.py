"""The child that checks the settings and downloads the model while Ray starts, and then frees its memory."""

import os
from multiprocessing.connection import Connection

from app.cli.child import run_as_child


def prepare(pipe: Connection) -> None:
    """Takes the settings and the user's folder. Reports the model found, checked, and downloaded."""
    settings, directory = pipe.recv()
    os.chdir(directory)  # before the hub's library resolves its cache's path

    from huggingface_hub.utils import disable_progress_bars, enable_progress_bars

    from deployments.config import ModelConfig
    from deployments.model.files import locate

    disable_progress_bars()
    locate(settings.part(ModelConfig), weights=False)
    pipe.send(None)

    from app.preflight import preflight  # takes seconds, which a misspelt name should not wait for

    settings, info = preflight(settings)
    pipe.send((settings, info))
    if not settings.tensorrt_engine_dir:
        enable_progress_bars()
        locate(settings.part(ModelConfig), weights=True)
    pipe.send(None)


if __name__ == "__main__":
    run_as_child(prepare)
