"""The simulated backend's `Launcher`."""

from stopline.deployments.engine.simulated.config import SimulatedConfig
from stopline.deployments.messages import ModelInfo
from stopline.deployments.messages.config import ModelConfig
from stopline.deployments.messages.errors import StartupError


def check(model: ModelConfig, engine: SimulatedConfig, info: ModelInfo) -> None:
    if engine.kv_cache_host_memory:
        raise StartupError("kv_cache_host_memory is not simulated: remove it")
    if engine.profile.startup_s >= engine.start_timeout_s:
        raise StartupError("simulated_profile's startup_s must be less than start_timeout_s")


def fetch_weights(model: ModelConfig, engine: SimulatedConfig) -> None:
    """It reads none."""


def command(python: str, engine: SimulatedConfig) -> list[str]:
    return [python, "-m", "stopline.deployments.engine.simulated"]


def environment(engine: SimulatedConfig) -> dict[str, str]:
    return {}
