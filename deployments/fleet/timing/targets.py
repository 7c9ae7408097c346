"""The times that users want kept."""

from typing import NamedTuple

from stopline.deployments.fleet.timing.step_model import StepModel
from stopline.deployments.messages.config import RoutingConfig
from stopline.deployments.messages.reports import StepLoad

_USUAL_PROMPT = StepLoad.of([(0, 1024)], ())
_LONE_STREAM = StepLoad.of((), [1024])


class Targets(NamedTuple):
    first_token_s: float
    token_s: float  # the mean over an answer's later tokens

    @classmethod
    def settle(cls, config: RoutingConfig, model: StepModel) -> "Targets":
        """One that is not given is what feels quick, unless the hardware could not keep that under load."""
        return cls(
            config.first_token_target_s or max(2.0, 4 * model.predict_s(_USUAL_PROMPT)),
            config.token_target_s or max(0.05, 4 * model.predict_s(_LONE_STREAM)),
        )
