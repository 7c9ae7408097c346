"""Loads a draft model beside its target. Rank 0 holds all of it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from stopline.deployments.engine.pytorch.drafts.drafter import ModelDrafter
from stopline.deployments.engine.pytorch.kernels.cpu.library import load_library
from stopline.deployments.engine.pytorch.loading.startup import Startup
from stopline.deployments.engine.pytorch.models.general import GeneralModel
from stopline.deployments.engine.pytorch.runtime.context import RankContext
from stopline.deployments.engine.pytorch.runtime.ranks import Ranks
from stopline.deployments.engine.pytorch.support.scheme import read_scheme
from stopline.deployments.engine.scheduling.batch import Capacity
from stopline.deployments.messages.errors import StartupError
from stopline.deployments.model.files.locating import locate
from stopline.deployments.model.files.sizes import read_sizes


def load_with_draft(context: RankContext) -> GeneralModel:
    """Every rank calls this. The draft model's cache has the target's blocks, and shares its memory."""
    ranks, engine = context.ranks, context.spec.engine
    with _blaming_draft(context):
        draft = Startup(_make_context(context)) if ranks.rank == 0 else None
        if draft and draft.model.network.states:
            raise StartupError("it has a recurrent state, which cannot forget a wrong guess")
    startup = Startup(replace(context, free_bytes=context.free_bytes - (draft.taken_bytes if draft else 0)))
    if startup.model.network.states:
        raise StartupError("draft_model cannot be used: a recurrent state cannot forget a wrong guess.")
    target = startup.finish(startup.plan_cache(draft.model.block_bytes if draft else 0))
    with _blaming_draft(context):
        if draft:
            model = draft.finish(Capacity(target.capacity.num_blocks))
            target.drafter = ModelDrafter(
                model,
                vocab_size=target.vocab_size,
                max_length=model.capacity.rotary_limit or model.context.spec.max_seq_len,
                max_tokens=engine.draft_tokens,
                max_batch_tokens=engine.batch_tokens,
                guesses_under_rules=target.sampler is None,  # a device's sampler accepts none of those
            )
    return target


def _make_context(target: RankContext) -> RankContext:
    spec = target.spec
    model = spec.engine.describe_draft(spec.model)
    assert model is not None
    folder = locate(model, weights=True)
    # Rounding costs a few right guesses, and halves the time of each.
    rounds = target.device.type == "cpu" and not read_scheme(folder) and load_library() is not None
    engine = spec.engine.model_copy(
        update={"quantization": "int8" if rounds else "none", "lora_adapters": {}, "lora_root": None}
    )
    length = min(spec.max_seq_len, read_sizes(folder).context_length or spec.max_seq_len)
    spec = spec.model_copy(update={"model": model, "engine": engine, "max_seq_len": length})
    return replace(target, spec=spec, folder=folder, ranks=Ranks())


@contextmanager
def _blaming_draft(context: RankContext) -> Iterator[None]:
    try:
        with context.ranks.failing_together():
            yield
    except StartupError as error:
        raise StartupError(f"draft_model {context.spec.engine.draft_model!r}: {error}") from error
