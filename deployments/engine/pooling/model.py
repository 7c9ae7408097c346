"""transformers' own model, followed by the modules that the checkpoint's files list."""

import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from stopline.deployments.engine.pooling.config import PoolingSpec
from stopline.deployments.engine.pooling.head import load_activation, load_layer, pick, pool
from stopline.deployments.engine.pooling.linears import pack_linears
from stopline.deployments.messages import Pooling
from stopline.deployments.messages.errors import StartupError, one_line
from stopline.deployments.model.files.locating import locate
from stopline.deployments.model.pooling.config import PoolerConfig, read_pooler_config
from stopline.deployments.model.tokenizer.loading import load_tokenizer

Input = tuple[list[int], Pooling]

_PROBE_LENGTHS = (3, 12)


class PoolingModel:
    def __init__(self, spec: PoolingSpec) -> None:
        """Raises `StartupError`."""
        if spec.engine.device == "cuda" and not torch.cuda.is_available():
            raise StartupError("device=cuda, but PyTorch finds no GPU on this node: set device=cpu.")
        self._device = torch.device(spec.engine.device)
        self._pooler = pooler = read_pooler_config(spec.model)
        self._model = model = _load_transformer(spec, pooler)
        for tensor in (*model.parameters(), *model.buffers()):
            # transformers leaves views of the file, which may be overwritten while the group serves.
            tensor.data = tensor.data.to(self._device, copy=True)
        if self._device.type == "cpu":
            pack_linears(model, spared=model.get_output_embeddings())  # which may be tied to the input's
        self._pad_id = getattr(model.config.get_text_config(), "pad_token_id", None) or 0
        modules = [module for module in pooler.modules if module.kind not in ("Pooling", "LogitScore")]
        # The last normalization is left to the caller, who may first cut the vector.
        self.normalizes = bool(modules) and modules[-1].kind == "Normalize" and not pooler.dimensions
        layers = [load_layer(module) for module in modules[: len(modules) - self.normalizes]]
        self._activation = load_activation(pooler.activation).to(self._device) if pooler.activation else None
        self._layers = nn.Sequential(*layers).to(self._device).eval()
        self.is_reranker = self._activation is not None
        self._pass = threading.local()
        if pooler.output == "text-generation":
            self._answer_ids = _find_answer_ids(spec, pooler)
            # Only each input's last token needs logits.
            model.get_output_embeddings().register_forward_pre_hook(
                lambda _, arguments: pick(arguments[0], self._pass.last_places)[:, None]
            )
        self.max_length = min(spec.max_seq_len, _count_positions(model) or spec.max_seq_len)
        self.width, self.can_batch = self._probe()
        if self.is_reranker and self.width != 1:
            raise StartupError(f"the model gives {self.width} scores for a pair; a reranker gives one")
        steps = ["+".join(each.options.get("modes", [each.kind])) for each in pooler.modules]
        self.description = (
            f"{model.config.model_type} in {str(model.dtype).removeprefix('torch.')} on {self._device.type}, "
            f"then {', '.join(steps) or 'its own head'}: {self.width} value(s) for each input"
            f"{'' if self.can_batch else ', one at a time since it cannot ignore padding'}"
        )

    @torch.inference_mode()
    def run(self, inputs: Sequence[Input]) -> np.ndarray:
        """`[inputs, width]`, in float32. Thread-safe."""
        lengths = torch.tensor([len(token_ids) for token_ids, _ in inputs], device=self._device)
        token_ids = self._pad([token_ids for token_ids, _ in inputs], self._pad_id)
        places = torch.arange(token_ids.shape[1], device=self._device)
        mask = places < lengths[:, None]
        arguments = {"input_ids": token_ids, "attention_mask": mask.long()}
        if any(pooling.type_ids for _, pooling in inputs):
            arguments["token_type_ids"] = self._pad([pooling.type_ids for _, pooling in inputs], 0)
        self._pass.last_places = lengths - 1
        output = self._model(**arguments)
        if self._pooler.output == "feature-extraction":
            firsts = torch.tensor([pooling.num_unpooled for _, pooling in inputs], device=self._device)
            modes = self._pooler.modules[0].options["modes"]
            vectors = pool(modes, output.last_hidden_state, mask & (places >= firsts[:, None]))
        elif self._pooler.output == "text-generation":
            yes, *no = output.logits[:, -1, self._answer_ids].float().unbind(1)
            vectors = (yes - sum(no))[:, None]
        else:
            vectors = output.logits.float()
        vectors = self._layers(vectors)[:, : self._pooler.dimensions]
        if self._activation is not None:
            kinds = {None: self._activation(vectors), True: vectors.sigmoid(), False: vectors}
            vectors = torch.stack([kinds[pooling.normalize][row] for row, (_, pooling) in enumerate(inputs)])
        return vectors.cpu().numpy()

    def _pad(self, rows: list[list[int]], value: int) -> Tensor:
        """On the right, where padding shifts no position."""
        padded = np.full((len(rows), max(map(len, rows))), value, dtype=np.int64)
        for place, row in zip(padded, rows, strict=True):
            place[: len(row)] = row
        return torch.from_numpy(padded).to(self._device)

    def _probe(self) -> tuple[int, bool]:
        """The width of a vector, and whether it stays the same beside a longer input."""
        ids = [i for i in range(1, 16) if i != self._pad_id]
        short, long = ((ids[: min(length, self.max_length)], Pooling()) for length in _PROBE_LENGTHS)
        try:
            alone = self.run([short])[0]
        except Exception as error:  # with remote code it can be anything
            raise StartupError(f"the model cannot run on token ids alone: {one_line(error)}") from None
        try:
            padded = self.run([short, long])[0]
        except ValueError:  # a decoder with a scoring head and no padding token refuses batches
            return len(alone), False
        tolerance = max(1e-3, 16 * torch.finfo(self._model.dtype).eps)
        return len(alone), math.dist(alone, padded) <= tolerance * max(1, math.hypot(*alone))


def _load_transformer(spec: PoolingSpec, pooler: PoolerConfig) -> Any:
    folder, trusted = locate(spec.model, weights=True), spec.model.trust_remote_code
    dtype = spec.engine.dtype
    if dtype == "auto" and spec.engine.device == "cpu":
        dtype = "float32"
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()  # it would list each weight of a head that is not needed
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trusted)
        config.get_text_config().use_cache = False
        model, report = _choose_class(config, pooler).from_pretrained(
            folder, config=config, dtype=dtype, trust_remote_code=trusted, output_loading_info=True
        )
    except Exception as error:  # with remote code it can be anything
        raise StartupError(f"cannot load {spec.model.model!r}: {one_line(error)}") from None
    is_pooled = pooler.output == "feature-extraction"  # which leaves BERT's own pooler unused
    if missing := sorted(k for k in report["missing_keys"] if not (is_pooled and k.startswith("pooler."))):
        raise StartupError(
            f"the checkpoint lacks {len(missing)} of the model's weights, such as {missing[0]}"
        )
    return model.eval()


def _choose_class(config: Any, pooler: PoolerConfig) -> Any:
    if pooler.output == "sequence-classification":
        return transformers.AutoModelForSequenceClassification
    if pooler.output == "text-generation":
        return transformers.AutoModelForCausalLM
    has_own_code = "AutoModel" in getattr(config, "auto_map", ())
    if type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING and not has_own_code:
        return transformers.AutoModelForTextEncoding  # T5 and its kin without their decoders
    return transformers.AutoModel


def _find_answer_ids(spec: PoolingSpec, pooler: PoolerConfig) -> list[int]:
    """The token whose logit is the score, and perhaps one whose logit is taken from it."""
    if options := pooler.modules[0].options:
        return [i for i in (options["true_token_id"], options.get("false_token_id")) if i is not None]
    vocabulary = load_tokenizer(spec.model).get_vocab()
    if not {"yes", "no"} <= vocabulary.keys():
        raise StartupError("task=rerank scores a language model by its tokens yes and no, and it lacks one")
    return [vocabulary["yes"], vocabulary["no"]]


def _count_positions(model: nn.Module) -> int | None:
    """RoBERTa's positions start after its padding id, so it has fewer than its configuration says."""
    for name, table in model.named_modules():
        if name.endswith("position_embeddings") and isinstance(table, nn.Embedding) and table.padding_idx:
            return table.num_embeddings - table.padding_idx - 1
    return None
