"""The preprocessor on Serve."""

from ray import serve

from stopline.deployments.config import Limits, ModelConfig, StopConfig
from stopline.deployments.messages import ModelInfo
from stopline.deployments.preprocess.preparer import Preparer
from stopline.deployments.preprocess.stage import PreprocessStage


@serve.deployment
class Preprocessor(PreprocessStage):
    def __init__(self, model: ModelConfig, info: ModelInfo, stops: StopConfig, limits: Limits) -> None:
        super().__init__(Preparer(model, info, stops, limits))
