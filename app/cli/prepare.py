"""The child that builds the graph and downloads the model while Ray starts, and then frees its memory."""

import os
from multiprocessing.connection import Connection

from app.cli.child import run_as_child


def prepare(pipe: Connection) -> None:
    """Takes the settings and the user's folder. Reports the model found, the graph, and the download done."""
    settings, directory = pipe.recv()
    os.chdir(directory)  # before the hub's library resolves its cache's path

    from deployments.config import ModelConfig
    from deployments.model.files import locate

    locate(settings.part(ModelConfig), weights=False)
    pipe.send(None)

    # These take seconds, which a misspelt name should not wait for.
    from ray import cloudpickle

    from app.graph import bind
    from app.preflight import preflight

    settings, info = preflight(settings)
    pipe.send((settings, cloudpickle.dumps(bind(settings, info))))
    locate(settings.part(ModelConfig), weights=settings.needs_weights)
    pipe.send(None)


if __name__ == "__main__":
    run_as_child(prepare)
