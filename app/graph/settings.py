"""Every setting of the server, in the flat form that `serve run`, config files and flags give."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar, cast

from pydantic import Field, PositiveFloat, ValidationError, model_validator
from pydantic.fields import FieldInfo

from stopline.app.graph.vllm_names import advise
from stopline.app.store.config import StoreConfig
from stopline.deployments.engine.launchers import CONFIGS
from stopline.deployments.engine.pytorch.config import PyTorchConfig
from stopline.deployments.engine.simulated.config import SimulatedConfig
from stopline.deployments.engine.tensorrt.config import TensorRTConfig
from stopline.deployments.messages import LogprobsMode
from stopline.deployments.messages.config import (
    Config,
    EngineConfig,
    FromCommas,
    FromJson,
    Limits,
    LoraConfig,
    ModelConfig,
    RecoveryConfig,
    RoutingConfig,
    StopConfig,
    TracingConfig,
)
from stopline.deployments.messages.errors import StartupError

API_KEY_VARIABLE = "STOPLINE_API_KEY"  # not a setting, because Serve logs its arguments

# Where Serve's calls use gRPC, its 4 MiB would refuse a large request or answer that our own limits admit.
MAX_CALL_BYTES = 2**30

# They hold before a request's model is known, so an entry of `models` cannot have its own.
SERVER_WIDE = (
    *("models", "placement", "api_keys_file", "grpc_local_only", "otlp_traces_endpoint"),
    *("max_body_size", "body_timeout_s", "max_upload_memory"),
    *("max_nesting", "max_tensor_elements", "stream_interval_s", "log_dir"),
    *StoreConfig.model_fields,
)

_STREAM_INTERVAL_ON_CPU_S = 0.04

Part = TypeVar("Part", bound=Config)


class GraphConfig(Config):
    models: Annotated[tuple[dict[str, Any] | str, ...], FromJson] = ()
    """Several models, as a JSON list. Each is a hub id, or settings that override the top-level ones."""
    placement: Literal["split", "colocated"] = "split"
    """`split` deploys the preprocessor and the postprocessor apart; `colocated` runs them in the ingress."""


class ApiConfig(Config):
    served_model_names: Annotated[tuple[str, ...], FromCommas] = ()
    """More names for the model, on every API. The first is the one that replies carry."""
    triton_defaults: bool = False
    """On the Triton routes, restore Triton's echo, kept stop word, `end_id` and greedy temperature."""
    grpc_local_only: bool = False
    """Refuse gRPC calls from other machines, even where HTTP is open to them."""
    api_keys_file: str | None = Field(None, min_length=1)
    """A YAML file of named API keys and their limits, reread when it changes."""
    stream_interval_s: float | None = Field(None, ge=0, le=10)
    """How long tokens may wait to share a write. Unset, 0.04 beside an engine on CPU, or else 0."""
    logprobs_mode: LogprobsMode = "raw_logprobs"
    """Unless a request says: `raw_logprobs`, or `processed_logprobs` of the distribution drawn from."""
    log_prompts: bool = False
    """Write each request's prompts to the log."""
    trace_file: str | None = Field(None, min_length=1)
    """Append each request's time, lengths and keyed block hashes to this file, for `stopline simulate`."""
    log_dir: str | None = Field(None, min_length=1)
    """A folder, on each node, that keeps the replicas' logs, as text and as JSON lines."""


class ScalingConfig(Config):
    min_replicas: int = Field(1, ge=0)
    """Fewest engine groups. With 0, the first request after a quiet spell waits for one to start."""
    max_replicas: int | None = Field(None, ge=1)
    """Most engine groups. Unset, `min_replicas`, or 1 if that is 0."""
    prefill_replicas: int = Field(0, ge=0)
    """Fewest groups that only read prompts, beside those that decode."""
    max_prefill_replicas: int | None = Field(None, ge=0)
    """Most such groups. Unset, `prefill_replicas`."""
    prefill_tensor_parallel_size: int | None = Field(None, ge=1)
    """Ranks that split each layer in a prefill group. Unset, `tensor_parallel_size`."""
    target_requests: float | None = Field(None, gt=0)
    """Open requests per group that scaling aims for. Unset, it goes by the targets of time."""
    target_streams: float = Field(128, gt=0)
    """Open requests per replica of the ingress and the postprocessor that scaling aims for."""
    target_prompts: float = Field(8, gt=0)
    """Open requests per replica of the preprocessor that scaling aims for."""
    upscale_delay_s: float = Field(10, ge=0)
    """How long load must stay high before a stage grows."""
    downscale_delay_s: float = Field(300, ge=0)
    """How long load must stay low before a stage shrinks."""
    drain_timeout_s: float = Field(600, ge=0)
    """How long a replica that is leaving may take to finish its requests."""
    health_check_timeout_s: float = Field(15, gt=0)
    """How long a replica may take over a health check. After three misses it is replaced."""
    min_stage_replicas: int = Field(1, ge=1)
    """Fewest replicas of the ingress, the preprocessor and the postprocessor, each."""
    max_stage_replicas: int = Field(4, ge=1)
    """Most replicas of the ingress, the preprocessor and the postprocessor, each."""
    stage_cpus: float = Field(0, ge=0)
    """CPUs that each replica of those stages reserves from Ray. On a cluster use 1, so nodes are added."""
    stage_resources: Annotated[dict[str, PositiveFloat], FromJson] = Field(default={})
    """Ray's custom resources that each replica of those stages reserves, as a JSON object."""
    cpus_per_rank: float = Field(0, ge=0)
    """CPUs that each rank reserves from Ray."""
    engine_resources: Annotated[dict[str, PositiveFloat], FromJson] = Field(default={})
    """Ray's custom resources that a group reserves on each of its nodes, as a JSON object."""
    wait_for_gpus: bool = False
    """For clusters that add GPU nodes on demand: check for GPUs and the backend on the engine's node."""
    max_open_requests: int = Field(2048, ge=1)
    """Requests for one model that one ingress replica holds, running or waiting. Further ones get a 429."""

    @model_validator(mode="after")
    def _check_ranges(self) -> "ScalingConfig":
        if self.max_replicas is not None and self.max_replicas < self.min_replicas:
            raise ValueError("max_replicas must be at least min_replicas")
        if self.max_prefill_replicas is not None and self.max_prefill_replicas < self.prefill_replicas:
            raise ValueError("max_prefill_replicas must be at least prefill_replicas")
        if self.prefill_tensor_parallel_size and not (self.prefill_replicas or self.max_prefill_replicas):
            raise ValueError("prefill_tensor_parallel_size needs prefill_replicas")
        if self.max_stage_replicas < self.min_stage_replicas:
            raise ValueError("max_stage_replicas must be at least min_stage_replicas")
        return self


class Settings(
    Limits,
    RecoveryConfig,
    ScalingConfig,
    RoutingConfig,
    TracingConfig,
    StoreConfig,
    ApiConfig,
    StopConfig,
    SimulatedConfig,
    TensorRTConfig,
    PyTorchConfig,
    GraphConfig,
    ModelConfig,
):
    @classmethod
    def parse(cls, args: Mapping[str, Any]) -> "Settings":
        """Raises `StartupError` with one line on the first wrong key or value."""
        try:
            settings = cls.model_validate(dict(args))
        except ValidationError as error:
            problem = error.errors()[0]
            reason = problem["msg"].removeprefix("Value error, ")
            if not problem["loc"]:
                raise StartupError(reason) from None
            key = str(problem["loc"][0])
            if key == "api_key":
                raise StartupError(
                    f"set the API key in {API_KEY_VARIABLE}: Serve logs its arguments"
                ) from None
            if problem["type"] == "extra_forbidden":
                advice = (
                    advise(key.replace("-", "_"), cls.model_fields, repr) or "see docs/reference/settings.md"
                )
                raise StartupError(f"unknown setting {key!r}; {advice}") from None
            raise StartupError(f"setting {key}={args[key]!r}: {reason}") from None
        settings._check_adapter_names(settings.entries())
        return settings

    def entries(self) -> list["Settings"]:
        """The whole settings of each model."""
        if not self.models:
            return [self]
        defaults = {name: getattr(self, name) for name in self.model_fields_set - {"models"}}
        by_name: dict[str, Settings] = {}
        for number, given in enumerate(self.models):
            own = {"model": given} if isinstance(given, str) else given
            try:
                if shared := next((name for name in SERVER_WIDE if name in own), None):
                    raise StartupError(f"{shared} holds for the whole server; set it beside models")
                if "model" not in own.keys() | defaults.keys():
                    raise StartupError("it names no model")
                entry = Settings.parse(defaults | own)
                for name in entry.served_model_names or entry.model_names:
                    if by_name.setdefault(name, entry) is not entry:
                        raise StartupError(f"the name {name!r} is taken; give it its own served_model_names")
            except StartupError as error:
                raise StartupError(f"models[{number}]: {error}") from None
        return list({id(entry): entry for entry in by_name.values()}.values())

    def _check_adapter_names(self, entries: list["Settings"]) -> None:
        taken = {name for entry in entries for name in entry.model_names}
        for entry in entries:
            if clashes := taken.intersection(entry.lora_adapters):
                advice = "; give each entry of models its own" if self.models and self.lora_adapters else ""
                raise StartupError(f"lora_adapters: the name {min(clashes)!r} is taken{advice}")
            taken.update(entry.lora_adapters)

    @property
    def hold_s(self) -> float:
        """`stream_interval_s`, or the default for the engine, which must be settled."""
        if self.stream_interval_s is not None:
            return self.stream_interval_s
        return _STREAM_INTERVAL_ON_CPU_S if self.device == "cpu" and self.engine != "simulated" else 0

    def part(self, kind: type[Part]) -> Part:
        """The settings that one stage reads, in a type that it can load without `app`."""
        return cast(Part, kind.model_construct(**{name: getattr(self, name) for name in kind.model_fields}))

    def backend_part(self) -> EngineConfig:
        """The settings of the backend, which must be settled. Raises `StartupError` for another's."""
        own = CONFIGS[self.engine]
        for engine, kind in CONFIGS.items():
            for name, field in kind.model_fields.items():
                if name not in own.model_fields and getattr(self, name) != field.default:
                    if self.engine == "pooling":  # type: ignore[comparison-overlap]
                        raise StartupError(f"{name} is not a setting of an embedder or a reranker: remove it")
                    raise StartupError(
                        f"{name} is not a setting of engine={self.engine}: remove it, or set engine={engine}"
                    )
        return self.part(own)

    def for_prefill(self) -> "Settings | None":
        """As the prefill groups have them, if there may be any. Those scale by the first token's target."""
        if not (most := self.max_prefill_replicas or self.prefill_replicas):
            return None
        size = self.prefill_tensor_parallel_size or self.tensor_parallel_size
        num_ranks = size * self.pipeline_parallel_size
        own = {"min_replicas": self.prefill_replicas, "max_replicas": most, "target_requests": None}
        ranks = {
            "tensor_parallel_size": size,
            "ranks_per_node": min(self.ranks_per_node or 0, num_ranks) or None,
        }
        return self.model_copy(update=own | ranks)

    @property
    def model_names(self) -> tuple[str, ...]:
        """Every name of the model, the one to show first."""
        return tuple(dict.fromkeys((*self.served_model_names, self.model)))


def _own_fields(kind: type[Config]) -> dict[str, FieldInfo]:
    return {name: field for name, field in kind.model_fields.items() if name in kind.__annotations__}


# How the command line's help and the settings page arrange them.
GROUPS = {
    "Model": _own_fields(ModelConfig),
    "Graph": _own_fields(GraphConfig),
    "Engine": _own_fields(EngineConfig),
    "LoRA": _own_fields(LoraConfig),
    "PyTorch backend": _own_fields(PyTorchConfig),
    "TensorRT-LLM backend": _own_fields(TensorRTConfig),
    "Simulated backend": _own_fields(SimulatedConfig),
    "Stops": _own_fields(StopConfig),
    "APIs": _own_fields(ApiConfig),
    "Store": _own_fields(StoreConfig),
    "Tracing": _own_fields(TracingConfig),
    "Routing": _own_fields(RoutingConfig),
    "Scaling": _own_fields(ScalingConfig),
    "Recovery": _own_fields(RecoveryConfig),
    "Limits": _own_fields(Limits),
}


def read_api_key() -> str | None:
    return os.environ.get(API_KEY_VARIABLE, "").strip() or None
