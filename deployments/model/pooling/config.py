"""What a checkpoint is for and, if it embeds or reranks, how: all as its sentence-transformers files say."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from stopline.deployments.messages import Task
from stopline.deployments.messages.config import ModelConfig
from stopline.deployments.messages.errors import StartupError
from stopline.deployments.model.files.locating import TRANSFORMER_CONFIGS, locate, read_json, read_modules

Json = dict[str, Any]
Output = Literal["feature-extraction", "sequence-classification", "text-generation"]

_OVERALL = "config_sentence_transformers.json"
_EMBEDDING = "sentence_embedding"  # the name under which modules pass a vector on
_TASKS: dict[str, Task] = {"SentenceTransformer": "embed", "CrossEncoder": "rerank"}
_FIELDS: dict[Output, str] = {
    "feature-extraction": "last_hidden_state",
    "sequence-classification": "logits",
    "text-generation": "logits",
}
_FIRST_STEPS = {"feature-extraction": "Pooling", "text-generation": "LogitScore"}
_LATER_STEPS = ("Dense", "LayerNorm", "Normalize")
# Older checkpoints have a flag for each mode. Several modes are joined in this order.
_POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
# Of the first module's options, those that are applied or cannot change a result.
_KNOWN_OPTIONS = {
    *("transformer_task", "modality_config", "module_output_name", "unpad_inputs"),
    *("max_seq_length", "do_lower_case", "processing_kwargs.chat_template"),
    *("trust_remote_code", "padding_side"),
}


@dataclass(frozen=True)
class Module:
    """A step after the transformer."""

    kind: str
    options: Json
    folder: Path | None = None


@dataclass(frozen=True, kw_only=True)
class PoolerConfig:
    output: Output
    modules: list[Module]
    activation: str | None = None  # a reranker's last step, as the path of a torch class
    dimensions: int | None = None
    max_length: int | None = None
    lower_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    messages: Literal["never", "if templated", "flat", "structured"] = "if templated"
    """Whether inputs go through the chat template, and whether as plain content or as parts."""
    template_options: Json = field(default_factory=dict)

    @property
    def pools_prompt(self) -> bool:
        return all(module.options.get("include_prompt", True) for module in self.modules)


def read_task(config: ModelConfig, folder: Path) -> Task:
    if config.task != "auto":
        return config.task
    if read_modules(folder):
        return _saved_task(folder)
    model = read_json(folder / "config.json")
    if _architecture(model).endswith("ForSequenceClassification"):
        return "rerank"
    return "embed" if _is_bare_encoder(model) else "generate"


def read_pooler_config(config: ModelConfig) -> PoolerConfig:
    """Raises `StartupError` for anything in the files that would not be applied."""
    folder = locate(config, weights=False)
    task, model = read_task(config, folder), read_json(folder / "config.json")
    if (folder / "adapter_config.json").is_file():
        raise StartupError("the model has an adapter_config.json: merge the adapter into the weights")
    if not (listed := read_modules(folder)):
        pooler = _default_config(task, model)
    elif task == _saved_task(folder):
        pooler = _saved_config(task, model, folder, listed)
    else:
        raise StartupError(f"task={task}, but the model's modules.json is for task={_saved_task(folder)}")
    num_labels = len(model.get("id2label") or ()) or model.get("num_labels", 2)
    if pooler.output == "sequence-classification" and num_labels != 1:
        raise StartupError(f"the model is a classifier with {num_labels} labels; a reranker has one")
    return pooler


def _architecture(model: Json) -> str:
    return str((model.get("architectures") or [""])[0])


def _is_bare_encoder(model: Json) -> bool:
    """BERT and its kin. A decoder without its head does not say how it should be pooled."""
    name = _architecture(model)
    if not name.endswith(("Model", "ForMaskedLM", "ForPreTraining")) or name.endswith("LMHeadModel"):
        return False
    if model.get("is_decoder") or model.get("is_encoder_decoder"):
        return False
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES  # takes seconds

    return name.endswith("ForMaskedLM") or model.get("model_type") in MODEL_FOR_MASKED_LM_MAPPING_NAMES


def _saved_task(folder: Path) -> Task:
    kind = read_json(folder / _OVERALL).get("model_type", "SentenceTransformer")
    if kind not in _TASKS:
        raise StartupError(f"the model is a {kind}; only {' and '.join(_TASKS)} models are supported")
    return _TASKS[kind]


def _default_config(task: Task, model: Json) -> PoolerConfig:
    """What sentence-transformers makes of a plain transformers checkpoint."""
    is_causal = _architecture(model).endswith("ForCausalLM")
    if task == "embed":
        mode = "lasttoken" if is_causal and model.get("is_causal", True) else "mean"
        return PoolerConfig(output="feature-extraction", modules=[Module("Pooling", {"modes": [mode]})])
    activation = _score_activation(model, {})
    if is_causal:
        return PoolerConfig(
            output="text-generation", modules=[Module("LogitScore", {})], activation=activation
        )
    if not _architecture(model).endswith("ForSequenceClassification"):
        raise StartupError(f"task=rerank, but a {_architecture(model) or 'bare model'} has no scoring head")
    return PoolerConfig(output="sequence-classification", modules=[], activation=activation)


def _saved_config(task: Task, model: Json, folder: Path, listed: list[Json]) -> PoolerConfig:
    file = next((name for name in TRANSFORMER_CONFIGS if read_json(folder / name)), TRANSFORMER_CONFIGS[0])
    overall, first = read_json(folder / _OVERALL), read_json(folder / file)
    output = first.get("transformer_task", "feature-extraction")
    if _kind(listed[0]) != "Transformer" or listed[0]["path"] not in ("", "."):
        raise StartupError(f"modules.json must begin with a Transformer in the top folder, not {listed[0]}")
    if output not in _FIELDS:
        raise StartupError(f"{file}: transformer_task={output} is not supported")
    _check_options(file, first, _FIELDS[output])
    modules = [_read_module(folder, entry) for entry in listed[1:] if _kind(entry) != "Dropout"]
    _check_order(modules, _FIRST_STEPS.get(output))
    _check_names(modules, task, _EMBEDDING if output == "feature-extraction" else "scores")
    prompts = {name: text or "" for name, text in (overall.get("prompts") or {}).items()}
    if (default := overall.get("default_prompt_name")) not in (None, "query", "document", *prompts):
        raise StartupError(f"{_OVERALL}: default_prompt_name is {default!r}, but there is no such prompt")
    message = (first.get("modality_config") or {}).get("message")
    return PoolerConfig(
        output=output,
        modules=modules,
        activation=_score_activation(model, overall) if task == "rerank" else None,
        dimensions=overall.get("truncate_dim"),
        max_length=first.get("max_seq_length"),
        lower_case=bool(first.get("do_lower_case")),
        prompts=prompts,
        default_prompt=prompts.get(default, ""),
        messages=("structured" if message.get("format") == "structured" else "flat") if message else "never",
        template_options=(first.get("processing_kwargs") or {}).get("chat_template") or {},
    )


def _kind(entry: Json) -> str:
    """The library has moved its classes between packages. Another package's class is another class."""
    path: str = entry["type"]
    return path.rpartition(".")[2] if path.startswith("sentence_transformers.") else path


def _check_options(file: str, options: Json, output_field: str) -> None:
    for name, value in options.items():
        if name not in _KNOWN_OPTIONS and value:
            for inner in value if isinstance(value, dict) else [""]:
                if not {inner, f"{name}.{inner}"} & _KNOWN_OPTIONS:
                    raise StartupError(f"{file}: {f'{name}.{inner}'.rstrip('.')} is not supported")
    modalities = options.get("modality_config") or {}
    if call := modalities.get("message") or modalities.get("text"):
        if (call.get("method"), call.get("method_output_name")) != ("forward", output_field):
            raise StartupError(f"{file}: only forward's {output_field} is supported, not {call}")
    elif modalities:
        raise StartupError(f"{file}: the model takes {', '.join(modalities)}, but no text")


def _read_module(folder: Path, entry: Json) -> Module:
    kind, place = _kind(entry), folder / entry["path"]
    options = read_json(place / "config.json") if entry["path"] else {}
    if options.get("module_input_name") == "token_embeddings":
        raise StartupError(f"modules.json: a {kind} that works on each token is not supported")
    if kind == "Pooling":
        if not options:
            raise StartupError(f"the model has no {entry['path']}/config.json to say how it pools")
        flagged = [mode for mode, flag in _POOLING_FLAGS.items() if options.get(flag)]
        modes = options.get("pooling_mode") or flagged or "mean"
        options["modes"] = [modes] if isinstance(modes, str) else modes
        for mode in options["modes"]:
            if mode not in _POOLING_FLAGS:
                raise StartupError(f"{entry['path']}/config.json: the pooling mode {mode!r} is not supported")
    return Module(kind, options, place)


def _check_order(modules: list[Module], first: str | None) -> None:
    kinds = [module.kind for module in modules]
    for place, kind in enumerate(kinds):
        if kind not in ((first,) if first and place == 0 else _LATER_STEPS):
            raise StartupError(f"modules.json: {kind} is not supported as module {place + 1}")
    if first and not kinds:
        raise StartupError(f"modules.json has no {first} module")


def _check_names(modules: list[Module], task: Task, name: str) -> None:
    """Each module must work on the last one's result, or the library would pass it by."""
    for module in modules:
        if module.kind in _LATER_STEPS:
            if (taken := module.options.get("module_input_name", _EMBEDDING)) != name:
                raise StartupError(f"modules.json: a {module.kind} that takes {taken} is not supported")
            name = module.options.get("module_output_name") or name
    if task == "embed" and name != _EMBEDDING:
        raise StartupError(f"modules.json: a last module that gives {name} is not supported")


def _score_activation(model: Json, overall: Json) -> str:
    """Each generation of the library saved it in another place."""
    return (
        overall.get("activation_fn")
        or (model.get("sentence_transformers") or {}).get("activation_fn")
        or model.get("sbert_ce_default_activation_function")
        or "torch.nn.Sigmoid"
    )
