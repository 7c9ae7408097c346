"""The preprocessor on Serve."""

from ray import serve

from stopline.deployments.config import Limits, ModelConfig, StopConfig
from stopline.deployments.messages import ModelInfo
from stopline.deployments.preprocess.stage import PreprocessStage, make_preparer


@serve.deployment
class Preprocessor(PreprocessStage):
    def __init__(self, model: ModelConfig, info: ModelInfo, stops: StopConfig, limits: Limits) -> None:
        super().__init__(make_preparer(model, info, stops, limits))
