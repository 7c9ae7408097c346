"""The settings that the stages read. `app/graph/settings.py` joins them into the one set that users give.

The descriptions are the documentation: the settings page and the command line's help are made from them.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import AfterValidator, BaseModel, BeforeValidator, ByteSize, ConfigDict, Field

_QUOTED = r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
# Also lists with a slip in them, such as `["\d", 'b'`, which are refused rather than taken for one text.
_LIST = re.compile(rf"""\s*\[\s*(?:\]\s*$|"(?:[^"\\]|\\.)*"\s*,?\s*\]\s*$|{_QUOTED}\s*,\s*["'])""", re.DOTALL)
_CLASS_THEN_MORE = re.compile(r"\[(?:[^\[\]\\]|\\[^\\])+\].*\S", re.DOTALL)


def _parse_json(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def _parse_commas(value: Any) -> Any:
    """An IPv6 host begins with a bracket too."""
    if isinstance(value, str) and not re.match(r"\s*\[(?![0-9a-fA-F.]*:)", value):
        return [item.strip() for item in value.split(",") if item.strip()]
    return [value] if isinstance(value, int) else _parse_json(value)


def _parse_texts(value: Any) -> Any:
    """A stop may hold a comma or a bracket, so only a list of quoted strings is more than one."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if _LIST.match(value) else [value]
    except ValueError as error:
        raise ValueError(
            f"it looks like a list, but is not JSON ({error}): use double quotes, and double each backslash"
        ) from None


def _parse_patterns(value: Any) -> Any:
    """A pattern may begin and end with a class that holds a quote, and so read as a JSON list of one."""
    is_pattern = isinstance(value, str) and _CLASS_THEN_MORE.match(value) and not re.search(r'",\s*"', value)
    return [value] if is_pattern else _parse_texts(value)


def _parse_object(value: Any) -> Any:
    if not isinstance(value, str) or value.lstrip().startswith("{"):
        return _parse_json(value)
    try:
        return yaml.safe_load(Path(value).expanduser().read_bytes()) or {}
    except (OSError, yaml.YAMLError) as error:
        raise ValueError(
            f"it is neither a JSON object nor a YAML file: {' '.join(str(error).split())}"
        ) from None


def _check_host(entry: str) -> str:
    match = re.fullmatch(r"(?:(?:\*\.)?[\w.-]+|\[[0-9a-fA-F:.]+\])(?::(\d{1,5}))?", entry)
    if not match or int(match[1] or 0) > 65535:
        raise ValueError(f"{entry!r} is not of the form host, host:port or *.domain")
    return entry


# A command line gives every value as a string.
FromJson = BeforeValidator(_parse_json)
FromJsonOrFile = BeforeValidator(_parse_object)
FromCommas = BeforeValidator(_parse_commas)
Texts = Annotated[tuple[str, ...], BeforeValidator(_parse_texts)]
Patterns = Annotated[tuple[str, ...], BeforeValidator(_parse_patterns)]
_Text = Annotated[str, Field(min_length=1)]


class Config(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        protected_namespaces=(),
        allow_inf_nan=False,
    )

    def change_in_place(self, values: Mapping[str, Any]) -> None:
        """For live settings, which are already checked: all who hold this object see them from now on."""
        vars(self).update({name: values[name] for name in type(self).model_fields if name in values})


class ModelConfig(Config):
    model: str = Field("HuggingFaceTB/SmolLM2-360M-Instruct", min_length=1)
    """A Hugging Face hub id or a folder."""
    revision: str | None = None
    """The hub branch, tag or commit."""
    task: Literal["auto", "generate", "embed", "rerank"] = "auto"
    """`generate`, `embed` or `rerank`. `auto` reads it from the checkpoint's files."""
    tokenizer: str | None = None
    """A hub id, `id@revision` or folder to take the tokenizer from, if not the model's."""
    chat_template: str | None = None
    """A Jinja template, or a file that holds one, in place of the tokenizer's."""
    trust_remote_code: bool = False
    """Run Python code that comes with the model or its tokenizer."""
    eos_token_ids: Annotated[tuple[Annotated[int, Field(ge=0)], ...], FromCommas] = ()
    """More ids that count as the model's end of sequence."""
    language_model_only: bool = False
    """Serve an image-text model without its vision tower, as a text model."""
    image_hosts: Annotated[tuple[Annotated[str, AfterValidator(_check_host)], ...], FromCommas] = ()
    """Hosts that image URLs may name: `host`, `host:port` or `*.domain`. With none, only data URLs work."""
    image_processor_args: Annotated[dict[str, Any], FromJson] = {}
    """Options of the model's image processor, as a JSON object, such as `{"max_pixels": 1000000}`."""
    max_seq_len: int | None = Field(None, ge=2)
    """Most tokens in a prompt and its answer together. Unset, the model's context length."""
    auto_truncate: bool = False
    """Cut an input to embed or rerank that is too long, unless its request says `truncate: false`."""
    use_generation_config: bool = False
    """Take sampling fields that a request leaves out from the model's `generation_config.json`."""

    def __hash__(self) -> int:
        """pydantic's would fail on a field that is a dict."""
        return hash((self.model, self.revision))


class StopConfig(Config):
    default_stop: Texts = ()
    """Stop strings for every request: one string, or a JSON list."""
    default_stop_regex: Patterns = ()
    """Stop patterns for every request: one pattern, or a JSON list."""
    default_stop_criteria: Annotated[tuple[dict[str, Any], ...], FromJson] = ()
    """Stop criteria for every request, as a JSON list."""
    criteria: Annotated[dict[str, str], FromJson] = {}
    """Your own criteria, as a JSON object from each name to its `module:Class`."""


class Limits(Config):
    max_body_size: ByteSize = Field(ByteSize(16 * 2**20), ge=1024)
    """Largest request body, also after decompression."""
    body_timeout_s: float = Field(60, gt=0)
    """How long a request's body may take to arrive."""
    max_upload_memory: ByteSize = Field(ByteSize(256 * 2**20), ge=1024)
    """Most bytes of bodies that an ingress replica holds while they arrive. One body always fits."""
    max_nesting: int = Field(64, ge=8, le=200)
    """Deepest nesting of JSON arrays and objects."""
    max_tensor_elements: int = Field(4 * 2**20, ge=1)
    """Most elements in one Triton tensor."""
    max_prompts: int = Field(256, ge=1)
    """Most prompts in one request."""
    max_inputs: int = Field(2048, ge=1)
    """Most texts to embed, or documents to rerank, in one request."""
    max_input_tokens: int = Field(2**20, ge=1)
    """Most tokens in all the inputs of one request to embed or rerank."""
    max_n: int = Field(128, ge=1)
    """Most choices for one prompt."""
    max_choices: int = Field(1024, ge=1)
    """Most choices or beams in one request, over all its prompts."""
    max_beam_width: int = Field(16, ge=1)
    """Most beams for one prompt."""
    max_logprobs: int = Field(20, ge=0)
    """Most alternatives returned for a token."""
    max_prompt_logprobs: int = Field(100, ge=0)
    """Most alternatives in `prompt_logprobs`, if that is more than `max_logprobs`."""
    max_reply_tokens: int = Field(2**21, ge=1)
    """Most echoed, scored or explained tokens in one reply, over all its choices. Alternatives count."""
    max_stops: int = Field(1024, ge=1)
    """Most stop strings in a request; also most stop ids and most bad words."""
    max_stop_length: int = Field(1024, ge=1)
    """Most characters in a stop string, stop pattern or bad word."""
    max_stop_criteria: int = Field(32, ge=1)
    """Most stop patterns in a request; also most criteria."""
    max_schema_size: ByteSize = Field(ByteSize(256 * 2**10), ge=1)
    """Largest JSON schema, grammar or list of tools."""
    max_images: int = Field(100, ge=1)
    """Most images in one request."""
    max_image_size: ByteSize = Field(ByteSize(20 * 2**20), ge=1)
    """Largest image file."""
    max_total_image_size: ByteSize = Field(ByteSize(64 * 2**20), ge=1)
    """Most bytes in all of a request's image files."""
    max_image_pixels: int = Field(2**26, ge=1, le=2**27)
    """Most pixels in an image."""
    image_fetch_timeout_s: float = Field(10, gt=0)
    """How long fetching a request's images may take."""


class LoraConfig(Config):
    lora_adapters: Annotated[dict[_Text, _Text], FromJson] = {}
    """LoRA adapters, as a JSON object from each name to its PEFT folder or hub id."""
    lora_root: str | None = Field(None, min_length=1)
    """A folder of adapters. Each is served under its path there, and may come or change at any time."""
    max_loras: int = Field(16, ge=1)
    """Most adapters that a group holds at once. The least recently used makes room."""
    lora_memory: ByteSize = Field(ByteSize(2 * 2**30), gt=0)
    """Largest total size of the weight files of the adapters that a group holds."""

    @property
    def has_adapters(self) -> bool:
        return bool(self.lora_adapters or self.lora_root)


class EngineConfig(LoraConfig):
    """What every backend takes. Each extends it with its own settings, in its `config.py`."""

    engine: Literal["auto", "tensorrt", "pytorch", "simulated"] = "auto"
    """`tensorrt`, `pytorch` or `simulated`. `auto` takes TensorRT-LLM where it and a GPU are present."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`cpu` or `cuda`. `auto` takes CUDA if the machine that builds the graph has a GPU."""
    tensor_parallel_size: int = Field(1, ge=1)
    """Ranks that split each layer."""
    ranks_per_node: int | None = Field(None, ge=1)
    """Spread a group over nodes, this many ranks on each. Unset, a group is on one node."""
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    """`float32`, `float16` or `bfloat16` weights. `auto` keeps the checkpoint's, but 16 bits on GPUs."""
    max_batch_size: int = Field(64, ge=1)
    """Most sequences that a group runs at once. Unset, 64 on CPU and 256 on GPUs."""
    max_batch_tokens: int | None = Field(None, ge=1)
    """Most tokens in one step; longer prompts come in chunks. Unset, 256 on CPU and 8192 on GPUs."""
    chunked_prefill: bool = True
    """TensorRT-LLM: split long prompts over steps. PyTorch always does."""
    prefix_caching: bool = True
    """Reuse the KV cache of prompts that begin alike."""
    kv_cache_memory: ByteSize | None = Field(None, gt=0)
    """Size of each rank's KV cache, such as `4GiB`. Unset, see `kv_cache_fraction`; on CPU, 2 GiB or more."""
    kv_cache_fraction: float = Field(0.9, gt=0, lt=1)
    """Share of a GPU's free memory that the KV cache takes."""
    kv_cache_host_memory: ByteSize | None = Field(None, gt=0)
    """Main memory of each rank, such as `32GiB`, for blocks that leave the KV cache, until a hit."""
    kv_cache_dtype: Literal["auto", "float16", "fp8"] = "auto"
    """`float16` on CPU, or `fp8` on GPUs, halves the KV cache, at some cost in accuracy."""
    prompt_lookup_tokens: int = Field(0, ge=0, le=16)
    """Speculate this many tokens a step by copying from earlier text. The output stays the same."""
    threads_per_rank: int | None = Field(None, ge=1)
    """CPU threads of each rank. Unset, the node's cores shared among its ranks."""
    rank_python: str | None = None
    """The Python that runs the ranks, if not the server's."""
    weights_root: Annotated[tuple[_Text, ...], FromCommas] = ()
    """Folders from under which `/update_weights_from_disk` may load. With none, it is refused."""
    start_timeout_s: float = Field(1800, gt=0)
    """How long a group may take to load."""
    stall_timeout_s: float = Field(120, gt=0)
    """How long a busy group may go without a step before it is replaced."""
    shutdown_timeout_s: float = Field(10, gt=0)
    """How long a group may take to exit before it is killed."""

    @property
    def num_ranks(self) -> int:
        return self.tensor_parallel_size

    @property
    def num_batches(self) -> int:
        """That run side by side, each with a cache of its own."""
        return 1

    @property
    def batch_tokens(self) -> int:
        """`max_batch_tokens`, or the backend's default."""
        return self.max_batch_tokens or 8192

    @property
    def loads_in_place(self) -> bool:
        """Whether running ranks can take other weights. Otherwise they start again."""
        return False


class TracingConfig(Config):
    otlp_traces_endpoint: str | None = Field(None, pattern=r"^(https?|grpc)://[^/\s]+\S*$")
    """Send OpenTelemetry traces here, such as `http://localhost:4318` or `grpc://localhost:4317`."""


class RoutingConfig(Config):
    first_token_target_s: float | None = Field(None, gt=0)
    """Time to the first token that routing and scaling aim for. Unset, 2, or more on slow hardware."""
    token_target_s: float | None = Field(None, gt=0)
    """Mean time between later tokens that they aim for. Unset, 0.05, or more on slow hardware."""
    max_queue_wait_s: float | None = Field(None, ge=0)
    """A request that no group could start within this time gets a 429 at once. Unset, it waits."""
    prefix_routing: bool = True
    """Count what each group has cached when predicting where a request is quickest."""


class RecoveryConfig(Config):
    max_resumes: int = Field(2, ge=0)
    """How many times a request may move to another engine group after its own has failed."""
    engine_wait_s: float = Field(1800, gt=0)
    """How long a request may wait while no engine group is running."""
    stage_wait_s: float = Field(60, gt=0)
    """How long a request may wait while no preprocessor, or no postprocessor, is running."""
