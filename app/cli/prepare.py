"""The child that builds the graph and downloads the model while Ray starts, and then frees its memory."""

import os
from multiprocessing.connection import Connection

from stopline.app.cli.child import run_as_child


def prepare(pipe: Connection) -> None:
    """Takes the settings and the user's folder. Reports the model found, the graph, and the download done."""
    settings, directory = pipe.recv()
    os.chdir(directory)  # before the hub's library resolves its cache's path

    from stopline.deployments.config import ModelConfig
    from stopline.deployments.engine.launchers import get_launcher
    from stopline.deployments.model.files import locate

    locate(settings.part(ModelConfig), weights=False)
    pipe.send(None)

    # These take seconds, which a misspelt name should not wait for.
    from ray import cloudpickle

    from stopline.app.graph.application import bind
    from stopline.app.graph.preflight import preflight

    settings, info = preflight(settings)
    pipe.send((settings, cloudpickle.dumps(bind(settings, info))))
    get_launcher(settings.engine).fetch_weights(settings.part(ModelConfig), settings.backend_part())
    pipe.send(None)


if __name__ == "__main__":
    run_as_child(prepare)
