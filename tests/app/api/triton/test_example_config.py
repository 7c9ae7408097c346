from pathlib import Path

import yaml
from ray.serve.schema import ServeDeploySchema

from stopline.app.graph.settings import Settings


def test_the_example_config_is_valid_and_local():
    text = (Path(__file__).parents[4] / "docs/examples/serve.yaml").read_text()
    config = ServeDeploySchema(**yaml.safe_load(text))
    assert (config.http_options.host, config.grpc_options.port) == ("127.0.0.1", 8001)
    assert Settings.parse(config.applications[0].args).model == Settings().model
