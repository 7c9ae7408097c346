"""The child that builds the graph and downloads the model while Ray starts, and then frees its memory."""

import gc
import os
from multiprocessing.connection import Connection

from stopline.app.cli.serve.child import run_as_child
from stopline.app.ingress.service import FailedModel
from stopline.deployments.messages.errors import one_line


def prepare(pipe: Connection) -> None:
    """Takes the settings and the user's folder. Reports the model found, the graph, and the downloads."""
    gc.disable()  # it would take a third of the time, in a process that only imports and ends
    settings, directory = pipe.recv()
    os.chdir(directory)  # before the hub's library resolves its cache's path

    from stopline.deployments.engine.launchers import get_launcher
    from stopline.deployments.messages.config import ModelConfig
    from stopline.deployments.model.files.locating import locate

    if not settings.models:
        locate(settings.part(ModelConfig), weights=False)
    pipe.send(None)

    # These take seconds, which a misspelt name should not wait for.
    from ray import cloudpickle

    from stopline.app.graph.application import bind
    from stopline.app.graph.preflight import preflight

    models = preflight(settings)
    pipe.send((models, cloudpickle.dumps(bind(settings, models))))
    for index, model in enumerate(models):
        if isinstance(model, FailedModel):
            continue
        own = model.settings
        try:
            get_launcher(own.engine).fetch_weights(own.part(ModelConfig), own.backend_part())
        except Exception as error:
            if len(models) == 1:
                raise
            models[index] = FailedModel(own, one_line(error))  # its engine will meet this too
    pipe.send(models)


if __name__ == "__main__":
    run_as_child(prepare)
