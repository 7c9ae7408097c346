"""The settings that only the simulated backend has."""

import json
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, ValidationError

from stopline.deployments.engine.backend import GroupSpec
from stopline.deployments.engine.scheduling.batch import BLOCK_SIZE
from stopline.deployments.fleet.timing.step_model import StepModel
from stopline.deployments.messages.config import EngineConfig

NOTICE = "its text means nothing"
FINGERPRINT_SUFFIX = "_simulated_text_means_nothing"


class Profile(StepModel):
    """A whole group, however many GPUs it stands for."""

    kv_tokens: int = Field(2_000_000, ge=BLOCK_SIZE, le=2**26)  # the pool's books take memory for each block
    startup_s: NonNegativeFloat = 0
    kv_token_bytes: NonNegativeInt = 0
    transfer_gb_s: PositiveFloat = 40

    @property
    def fetch_token_s(self) -> float:
        return self.kv_token_bytes / (self.transfer_gb_s * 1e9)


PROFILES = {
    # Fitted to the throughputs that NVIDIA publishes for Llama 3.1 8B in FP8. The cache's size is assumed.
    "llama-8b-h100": Profile(
        base_ms=4.5,
        prefill_token_ms=0.0134,
        attended_pair_ms=1.15e-6,
        decode_sequence_ms=0.0154,
        context_token_ms=1.74e-5,
        kv_tokens=1_000_000,
        kv_token_bytes=65_536,
    ),
    "instant": Profile(),
}


def _parse_profile(value: Any) -> str | Profile:
    if isinstance(value, str) and value.strip() in PROFILES:
        return value.strip()
    if isinstance(value, str) and value.lstrip().startswith("{"):
        try:
            value = json.loads(value)
        except ValueError as error:
            raise ValueError(f"it is not JSON ({error})") from None
    if not isinstance(value, dict | Profile):
        raise ValueError(f'give {" or ".join(PROFILES)}, or a JSON object such as {{"base_ms": 20}}')
    try:
        return Profile.model_validate(value)
    except ValidationError as error:
        problem = error.errors()[0]
        key = problem["loc"][0]
        if key not in Profile.model_fields:
            raise ValueError(f"unknown key {key!r}; the keys are {', '.join(Profile.model_fields)}") from None
        raise ValueError(f"{key}: {problem['msg']}") from None


class SimulatedConfig(EngineConfig):
    simulated_profile: Annotated[str | Profile, BeforeValidator(_parse_profile)] = "llama-8b-h100"
    """What a group imitates: `llama-8b-h100`, `instant`, or step times as JSON."""

    @property
    def profile(self) -> Profile:
        given = self.simulated_profile
        return PROFILES[given] if isinstance(given, str) else given

    @property
    def profile_name(self) -> str:
        given = self.simulated_profile
        return given if isinstance(given, str) else given.model_dump_json(exclude_defaults=True)


SimulatedSpec = GroupSpec[SimulatedConfig]
