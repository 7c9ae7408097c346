"""Loads a draft model beside its target. Rank 0 holds all of it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from stopline.deployments.engine.pytorch import memory
from stopline.deployments.engine.pytorch.drafts.drafter import ModelDrafter
from stopline.deployments.engine.pytorch.native.library import load_library
from stopline.deployments.engine.pytorch.quantized.scheme import read_scheme
from stopline.deployments.engine.pytorch.ranks import Ranks
from stopline.deployments.engine.pytorch.site import Site
from stopline.deployments.engine.pytorch.weights import Weights
from stopline.deployments.engine.scheduling.batch import Capacity, Model
from stopline.deployments.messages.errors import StartupError
from stopline.deployments.model.files.locating import locate
from stopline.deployments.model.files.sizes import read_sizes

Load = Callable[[Site, Weights | None], Model]


@dataclass
class _Measured(Exception):
    needs: memory.Needs
    weight_bytes: int


@dataclass(frozen=True, kw_only=True)
class _DraftSite(Site):
    """Its cache has the target's blocks. Until their number is known, a load ends once it knows its size."""

    num_blocks: int | None = None

    def plan_cache(self, needs: memory.Needs, weight_bytes: int, step_bytes: int = 0) -> Capacity:
        if needs.state_bytes:
            raise StartupError("it has a recurrent state, which cannot forget a wrong guess")
        if self.num_blocks is None:
            raise _Measured(needs, weight_bytes)
        return Capacity(self.num_blocks)


def load_with_draft(site: Site, weights: Weights | None, load: Load) -> tuple[Model, ModelDrafter | None]:
    """Every rank calls this. The two models share the memory that is set aside for the cache."""
    if site.spec.engine.draft_model is None:
        return load(site, weights), None
    with site.ranks.failing_together():
        own_site = _make_site(site) if site.ranks.rank == 0 else None
        try:
            if own_site:
                _load_draft(own_site, load)
        except _Measured as size:
            site = replace(
                site,
                free_bytes=site.free_bytes - size.weight_bytes,
                draft_block_bytes=sum(size.needs.block_bytes.values()),
            )
    target = load(site, weights)
    with site.ranks.failing_together():
        if target.capacity.num_states:
            raise StartupError("draft_model cannot be used: a recurrent state cannot forget a wrong guess.")
        num_blocks = target.capacity.num_blocks
        model = _load_draft(replace(own_site, num_blocks=num_blocks), load) if own_site else None
    if own_site is None or model is None:
        return target, None
    return target, ModelDrafter(
        model,
        vocab_size=target.vocab_size,
        max_length=model.capacity.rotary_limit or own_site.spec.max_seq_len,
        max_tokens=site.spec.engine.draft_tokens,
        max_batch_tokens=memory.count_batch_tokens(site.spec.engine),
        guesses_under_rules=not hasattr(target, "sampler"),  # a device's sampler accepts none of those
    )


def _make_site(site: Site) -> _DraftSite:
    spec = site.spec
    model = spec.engine.describe_draft(spec.model)
    assert model is not None
    folder = locate(model, weights=True)
    # Rounding costs a few right guesses, and halves the time of each.
    rounds = site.device.type == "cpu" and not read_scheme(folder) and load_library() is not None
    engine = spec.engine.model_copy(
        update={"quantization": "int8" if rounds else "none", "lora_adapters": {}, "lora_root": None}
    )
    length = min(spec.max_seq_len, read_sizes(folder).context_length or spec.max_seq_len)
    spec = spec.model_copy(update={"model": model, "engine": engine, "max_seq_len": length})
    return _DraftSite(spec, folder, Ranks(), site.device, site.free_bytes)


def _load_draft(site: _DraftSite, load: Load) -> Model:
    try:
        return load(site, None)
    except StartupError as error:
        raise StartupError(f"draft_model {site.spec.model.model!r}: {error}") from error
