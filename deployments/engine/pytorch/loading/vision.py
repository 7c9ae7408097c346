"""Readies a model for images. A trial picture shows what the model needs, and whether we match it."""

import inspect
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from stopline.deployments.engine.pytorch.images.encoder import ImageEncoder, find_runs
from stopline.deployments.engine.pytorch.images.features import Form
from stopline.deployments.engine.pytorch.images.profiling import reserve_memory
from stopline.deployments.engine.pytorch.images.splicing import Splicer
from stopline.deployments.engine.pytorch.images.store import Encode, refusing
from stopline.deployments.engine.pytorch.loading.check import choose_tolerance, measure_error
from stopline.deployments.engine.pytorch.loading.pretrained import blaming
from stopline.deployments.engine.pytorch.models.base import Model
from stopline.deployments.engine.pytorch.models.general import GeneralModel
from stopline.deployments.engine.pytorch.network.network import Network
from stopline.deployments.engine.pytorch.runtime.context import RankContext
from stopline.deployments.engine.scheduling.batch import NO_STATE, Chunk
from stopline.deployments.engine.scheduling.image_layout import EncodedImage, ImageLayout
from stopline.deployments.messages import PromptImage
from stopline.deployments.messages.errors import StartupError
from stopline.deployments.model.images.processor import ImageTextProcessor

logger = logging.getLogger(__name__)

_TRIAL_TEXT = "Look at {} and tell me what it shows."
_TRIAL_SIZE = (168, 112)
_NUM_COMPARED = 3  # of the last tokens
_TOWER_SHARE = 0.25  # of the memory that the weights leave, unless the KV cache leaves more
_RUN_MARGIN = 1.25  # a picture of another shape may have a few more tokens


class _Trial(NamedTuple):
    token_ids: list[int]
    arguments: dict[str, Any]  # what else the processor gives the model, but for the pixels
    slot_id: int
    form: Form
    encoded: EncodedImage

    @property
    def offset(self) -> int:
        return self.token_ids.index(self.slot_id)


class Vision:
    """Every rank makes one before the cache is planned, and calls `check_steps` after.

    If the trial fails, the model still serves text, and images are refused with the reason.
    """

    def __init__(self, context: RankContext, network: Network) -> None:
        self.splicer: Splicer | None = None
        self.min_batch_tokens = 0
        self._context = context
        self._network = network
        self._encoder: ImageEncoder | None = None
        self._tower_bytes = 0
        self._refusal = "only rank 0 encodes them."
        with self.refusing_on_failure():
            with self._together():
                trial = self._encode_trial() if context.ranks.rank == 0 else None
            self._trial: _Trial = context.ranks.exchange(trial)[0]  # type: ignore[assignment]
            self.splicer = Splicer(network, self._trial.form, self._trial.slot_id)
            with self._together():
                self._run_plainly(self.splicer)
            with self._together():
                if self._encoder and context.device.type == "cuda":
                    share = max(_TOWER_SHARE, 1 - context.spec.engine.kv_cache_fraction)
                    most_bytes = int(share * (context.free_bytes - network.weight_bytes))
                    self._tower_bytes = reserve_memory(self._encoder, context.spec.max_seq_len, most_bytes)

    @property
    def context(self) -> RankContext:
        """With steps large enough for the tokens that must share one, and less the tower's memory."""
        spec = self._context.spec
        size = max(spec.engine.batch_tokens, self.min_batch_tokens)
        engine = spec.engine.model_copy(update={"max_batch_tokens": size})
        spec = spec.model_copy(update={"engine": engine})
        return replace(self._context, spec=spec, free_bytes=self._context.free_bytes - self._tower_bytes)

    @property
    def encode(self) -> Encode:
        return self._encoder or refusing(self._refusal)

    def check_steps(self, model: GeneralModel) -> None:
        """Runs the trial again, in chunks through the cache, unless images are refused already."""
        if self.splicer is None:
            return
        with self._together():
            error = measure_error(self._run_paged(model), self._expected)
            if not error <= choose_tolerance(model):
                raise StartupError(
                    "with a trial image its paged path and the model's plain forward disagree, "
                    f"by {error:.1%} of the logits' spread."
                )

    @contextmanager
    def refusing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except StartupError as error:
            self._refusal, self.splicer, self._encoder = str(error), None, None
            self._network.tower = None
            if self._context.ranks.rank == 0:
                logger.warning("This model is served without images: %s", error)

    def _encode_trial(self) -> _Trial:
        network = self._network
        if "mm_encoder_outputs" not in inspect.signature(network.module.forward).parameters:
            raise StartupError("in this version of transformers its forward takes no encoded images.")
        processor = ImageTextProcessor(self._context.spec.model)
        self._encoder = ImageEncoder(network.tower, processor, network.device, network.dtype)
        picture = Image.effect_mandelbrot(_TRIAL_SIZE, (-2, -1, 1, 1), 30).convert("RGB")
        text = _TRIAL_TEXT.format(processor.placeholder)
        inputs = processor.run(text, picture, return_tensors="pt", **processor.untiled)
        if (length := inputs["input_ids"].shape[1]) > self._context.spec.max_seq_len:
            raise StartupError(f"even a small one takes {length} tokens, which is more than max_seq_len.")
        arguments = {
            name: value.numpy()
            for name, value in inputs.items()
            if isinstance(value, Tensor) and not value.is_floating_point()
            if name not in ("input_ids", "attention_mask")
        }
        return _Trial(
            inputs["input_ids"][0].tolist(), arguments, processor.slot_id, *self._encoder.encode(inputs)
        )

    def _run_plainly(self, splicer: Splicer) -> None:
        """Keeps the logits, and learns from the masks in which layers a picture's tokens see each other."""
        network, trial = self._network, self._trial
        arguments = {
            name: torch.from_numpy(each).to(network.device) for name, each in trial.arguments.items()
        }
        rows = splicer.read(bytearray(trial.encoded.features), len(trial.encoded.slots))
        with _watching_masks(network, len(trial.token_ids)) as masks:
            logits = network.run_plainly(trial.token_ids, **arguments, **splicer.as_argument(rows))
        self._expected = logits[-_NUM_COMPARED:].float().clone()

        runs = find_runs(trial.encoded.slots)
        within_runs = torch.zeros(len(trial.token_ids), len(trial.token_ids), dtype=torch.bool)
        for start, end in runs:
            run = slice(trial.offset + start, trial.offset + end)
            within_runs[run, run] = True
        ahead = {index: seen for index, visible in masks if (seen := visible.triu(1)).any()}
        if not ahead:
            return
        if not all(seen.equal(within_runs.triu(1)) for seen in ahead.values()):
            raise StartupError("its tokens see later ones that are not of the same image.")
        if network.states:
            raise StartupError("it has both recurrent state and attention in both directions.")
        for index in ahead:
            layer = network.layers[index]
            network.layers[index] = layer._replace(scoring=layer.scoring._replace(sees_runs=True))
        self._trial = trial._replace(encoded=replace(trial.encoded, runs=runs))
        self.min_batch_tokens = int(max(end - start for start, end in runs) * _RUN_MARGIN)
        if self._encoder:
            self._encoder.max_run = self.context.spec.engine.batch_tokens

    def _run_paged(self, model: Model) -> Tensor:
        trial, capacity = self._trial, model.capacity
        token_ids, length = trial.token_ids, len(trial.token_ids)
        layout = ImageLayout([PromptImage(trial.offset, trial.encoded.length, b"", b"")], [trial.encoded])
        step = min(self.context.spec.engine.batch_tokens, trial.offset + trial.encoded.length // 2)
        places = range(-(-length // capacity.block_size))
        # A window's blocks are used in turn, which is safe since they hold a window and a step.
        tables = {
            window: [each % count for each in places] for window, count in capacity.window_blocks.items()
        }
        logits, start = [], 0
        while start < length:
            end = layout.fit(start, min(start + step, length - (start < length - 1)))
            chunk = Chunk(
                token_ids[start:end],
                start,
                list(places),
                max(0, end - max(start, length - _NUM_COMPARED)),
                tables,
                (0 if start else NO_STATE, 0) if capacity.num_states else None,
                length > (capacity.rotary_limit or length),
                shift=layout.shift(start),
                image_rows=layout.rows(start, end),
            )
            logits.append(model.forward([chunk]).clone())
            start = end
        return torch.cat(logits)

    @contextmanager
    def _together(self) -> Iterator[None]:
        with self._context.ranks.failing_together(), blaming("it failed on a trial image"):
            yield


@contextmanager
def _watching_masks(network: Network, length: int) -> Iterator[list[tuple[int, Tensor]]]:
    """Collects, for each use of attention, the index of its layer and which keys each query sees."""
    masks: list[tuple[int, Tensor]] = []

    def note(module: Any, arguments: Any, keywords: Any) -> None:
        for value in (*arguments, *keywords.values()):
            if isinstance(value, Tensor) and value.ndim == 4 and value.shape[2:] == (length, length):
                # SDPA's mask is true where a key is seen, and eager attention's adds zero there.
                visible = value[0, 0] if value.dtype == torch.bool else value[0, 0] == 0
                masks.extend((index, visible.cpu()) for index in network.layers_of[module])

    with ExitStack() as stack:
        for module in network.layers_of:
            stack.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
        yield masks
