"""The preprocessor on Serve."""

from ray import serve

from deployments.config import Limits, ModelConfig, StopConfig
from deployments.messages import ModelInfo
from deployments.preprocess.preparer import Preparer
from deployments.preprocess.stage import PreprocessStage


@serve.deployment
class Preprocessor(PreprocessStage):
    def __init__(self, model: ModelConfig, info: ModelInfo, stops: StopConfig, limits: Limits) -> None:
        super().__init__(Preparer(model, info, stops, limits))
