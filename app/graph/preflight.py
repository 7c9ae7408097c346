"""Everything that can be checked before a replica starts. `serve run` exits with 0 if one fails later."""

import logging
import tempfile
from pathlib import Path

import msgspec
import ray

from stopline.app.api.http.keys import Keys, read_operator_key
from stopline.app.graph.settings import Settings
from stopline.app.ingress.service import CheckedModel, FailedModel
from stopline.deployments.engine.launchers import get_launcher
from stopline.deployments.engine.lora.catalog import check_adapters
from stopline.deployments.engine.mpi import mpirun
from stopline.deployments.engine.selection import check_gpus, count_local_gpus, select_engine, select_pooling
from stopline.deployments.engine.simulated.config import FINGERPRINT_SUFFIX
from stopline.deployments.messages import ModelInfo
from stopline.deployments.messages.config import ModelConfig, StopConfig
from stopline.deployments.messages.errors import StartupError, one_line
from stopline.deployments.model.files.hub import split_revision
from stopline.deployments.model.files.locating import has_separate_tokenizer, locate, open_model
from stopline.deployments.model.files.pin import Pin
from stopline.deployments.model.info import inspect_model
from stopline.deployments.model.pooling.config import read_task
from stopline.deployments.model.pooling.info import inspect_pooler
from stopline.deployments.model.tokenizer.loading import read_template
from stopline.deployments.stop.registry import check_config

logger = logging.getLogger("ray.serve")

_IN_FINGERPRINT = ("chat_template", "task", "engine", "device", "dtype", "quantization", "kv_cache_dtype")


def check_keys(settings: Settings) -> None:
    """Raises `StartupError`. Only the ingress's nodes must have the keys file."""
    file = settings.api_keys_file
    Keys(read_operator_key(), file if file and Path(file).expanduser().exists() else None)


def make_log_dir(settings: Settings) -> None:
    """Raises `StartupError`. Logs may hold prompts, so a new folder is for its owner alone."""
    if settings.log_dir:
        try:
            Path(settings.log_dir).expanduser().mkdir(0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=Path(settings.log_dir).expanduser()).close()
        except OSError as error:
            raise StartupError(f"cannot write to log_dir {settings.log_dir!r}: {error.strerror}") from None


def preflight(settings: Settings) -> list[CheckedModel | FailedModel]:
    """Raises `StartupError` if no model can be served."""
    make_log_dir(settings)
    num_gpus = int(ray.cluster_resources().get("GPU", 0)) if ray.is_initialized() else count_local_gpus()
    models: list[CheckedModel | FailedModel] = []
    num_free = num_gpus
    for entry in settings.entries():
        try:
            has_gpus = num_gpus > 0 or entry.wait_for_gpus
            models.append(_check(entry, has_gpus, num_free if entry.min_replicas else num_gpus))
        except Exception as error:  # odd files can break a library in any way
            if not settings.models:
                raise
            if not isinstance(error, StartupError):
                logger.exception("Could not read %s.", entry.model)
                error = StartupError(f"{type(error).__name__}: {one_line(error)}")
            models.append(FailedModel(entry, str(error)))
        else:
            for own in filter(None, (models[-1].settings, models[-1].settings.for_prefill())):
                num_free = max(0, num_free - own.min_replicas * own.num_ranks * (own.device == "cuda"))
    failures = [
        f"{each.settings.model_names[0]}: {each.reason}" for each in models if isinstance(each, FailedModel)
    ]
    if len(failures) == len(models):
        raise StartupError("; ".join(failures))
    return models


def check_model(asked: Settings) -> CheckedModel:
    """One more, for a server that is running. Raises `StartupError`."""
    [model] = preflight(asked)
    assert isinstance(model, CheckedModel)
    return model


def settle(asked: Settings, has_gpus: bool) -> CheckedModel:
    """Reads and pins the model's files, and chooses its engine and device. Raises `StartupError`."""
    settings, pin = _pin(select_engine(asked, has_gpus))
    model = settings.part(ModelConfig)
    folder = locate(model, weights=False)
    if (task := read_task(model, folder)) == "generate":
        info, adapters = _inspect_generator(settings), check_adapters(settings)
    elif settings.lora_adapters or settings.for_prefill():
        name = "lora_adapters" if settings.lora_adapters else "prefill_replicas"
        raise StartupError(f"{name} is not a setting of an embedder or a reranker: remove it")
    else:
        if settings.lora_root:  # it may be a default that is meant for other entries
            logger.warning("lora_root does not apply to %s, which does not generate.", settings.model)
        adapters = {"lora_root": None}
        if not asked.target_requests:  # it has no tokens to time
            settings = settings.model_copy(update={"target_requests": max(1, asked.max_batch_size * 3 / 4)})
        settings, info = select_pooling(settings, asked.engine, task), inspect_pooler(model, folder, task)
    info = pin.attach(info, *(getattr(settings, name) for name in _IN_FINGERPRINT))
    if settings.engine == "simulated":
        info = msgspec.structs.replace(info, fingerprint=info.fingerprint + FINGERPRINT_SUFFIX)
    return CheckedModel(settings.model_copy(update=adapters), info)


def _inspect_generator(settings: Settings) -> ModelInfo:
    model = settings.part(ModelConfig)
    if settings.engine != "simulated":
        return inspect_model(model)
    cache_tokens = settings.profile.kv_tokens
    context = min(settings.max_seq_len or cache_tokens, cache_tokens)
    return inspect_model(model.model_copy(update={"max_seq_len": context}), context)


def _reads_weights(settings: Settings) -> bool:
    return settings.engine != "simulated" and not settings.tensorrt_engine_dir


def _pin(settings: Settings) -> tuple[Settings, Pin]:
    """The settings with commits for branches and a template for its file, which mean the same at any time."""
    pin, model = Pin(), settings.part(ModelConfig)
    update = {"revision": pin.add_model(model, weights=_reads_weights(settings))}
    if settings.tensorrt_engine_dir:
        pin.add_engines(settings.tensorrt_engine_dir)
    if has_separate_tokenizer(model):
        update["tokenizer"] = _at(str(model.tokenizer), pin.add_tokenizer(model))
    if draft := settings.describe_draft(model):
        try:
            update["draft_model"] = _at(draft.model, pin.add_model(draft, is_draft=True))
        except StartupError as error:
            raise StartupError(f"draft_model: {error}") from None
    if model.chat_template is not None:
        update["chat_template"] = read_template(model.chat_template)
    return settings.model_copy(update=update), pin


def _at(name: str, commit: str | None) -> str:
    return f"{split_revision(name)[0]}@{commit}" if commit else name


def _check_prefill(settings: Settings, info: ModelInfo, num_gpus: int) -> None:
    if (readers := settings.for_prefill()) is None:
        return
    if not settings.prefix_caching and settings.engine != "tensorrt":
        raise StartupError("prefill_replicas needs prefix_caching, which is where fetched blocks go")
    try:
        engine = select_engine(readers, settings.device == "cuda").backend_part()
        if not settings.wait_for_gpus and engine.num_ranks != settings.num_ranks:
            get_launcher(engine.engine).check(settings.part(ModelConfig), engine, info)
    except StartupError as error:
        raise StartupError(f"prefill_tensor_parallel_size: {error}") from None
    # With fewer, a prefill group might take the GPUs that the only decoding group needs.
    num_needed = max(1, readers.min_replicas) * readers.num_ranks + settings.num_ranks
    if settings.device == "cuda" and not settings.wait_for_gpus and num_gpus < num_needed:
        raise StartupError(
            f"prefill_replicas and one decoding group need {num_needed} GPUs, and found {num_gpus}: "
            "lower it, or set wait_for_gpus=true if the cluster adds GPU nodes on demand"
        )


def _check(asked: Settings, has_gpus: bool, num_gpus: int) -> CheckedModel:
    check_config(asked.part(StopConfig))
    settings, info = settle(asked, has_gpus)
    engine = settings.backend_part()
    if not settings.wait_for_gpus:
        get_launcher(engine.engine).check(settings.part(ModelConfig), engine, info)
        check_gpus(engine, num_gpus)
        mpirun.find_mpirun(mpirun.rank_python(engine))
    _check_prefill(settings, info, num_gpus)
    for model in (settings.part(ModelConfig), settings.describe_draft(settings.part(ModelConfig))):
        if model and _reads_weights(settings) and open_model(model).repository is None:
            locate(model, weights=True)  # what this node lacks, it has not pinned
    return CheckedModel(settings, info)
