"""Hands adapters to TensorRT-LLM's own LoRA, in a form of which it ignores nothing.

The library reads a folder. It knows no `alpha_pattern`, passes over the embedding, the head and any module
that it does not have, and may read the folder again at any time. So it gets a private copy, with the
scales multiplied in and fused projections split, and only of modules on which a trial has shown it to work.
"""

import asyncio
import json
import shutil
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from stopline.deployments.engine.lora.files import CONFIG, WEIGHTS, AdapterError, UnreadableError
from stopline.deployments.engine.lora.gate import SpentError, read_exactly
from stopline.deployments.engine.lora.updates import Target, Update, read_updates
from stopline.deployments.engine.tensorrt.config import TensorRTSpec
from stopline.deployments.engine.tensorrt.llm.client import LibraryClient, LibraryRequestError, LoRARequest
from stopline.deployments.engine.tensorrt.requests.gate import Gate
from stopline.deployments.messages import Adapter
from stopline.deployments.messages.errors import RequestError, StartupError, one_line
from stopline.deployments.model.files.locating import locate, read_json

_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_HOST_COPIES = 4  # times `lora_memory`


class LibraryLoader:
    """A `Loader`."""

    def __init__(self, library: LibraryClient, gate: Gate, spec: TensorRTSpec) -> None:
        """It blocks, so call it outside the event loop."""
        self._library = library
        self._gate = gate
        self._config = spec.engine
        # The library keeps all that it has ever read: on the host, and in earlier releases on the GPU too.
        self._kept: dict[str, int] = {}  # bytes, by digest
        self._max_kept = _HOST_COPIES * spec.engine.lora_memory
        if not library.release.frees_adapters_from_gpu:
            on_gpu = library.spare_bytes // 2 if library.spare_bytes else spec.engine.lora_memory
            self._max_kept = min(self._max_kept, on_gpu)
        self._base = locate(spec.model, weights=False)
        self._folder = Path(spec.link_path).with_name("adapters")
        self._threads = ThreadPoolExecutor(2, thread_name_prefix="adapter")
        self._dropped: set[str] = set()  # whose folders are still there
        self._targets: dict[str, Target] = {}
        for name, targets in _list_targets(self._base, spec.engine.tensor_parallel_size).items():
            if self._is_applied(name, targets):
                self._targets |= targets
        if not self._targets:
            raise StartupError(
                f"TensorRT-LLM {library.release.version} does not apply LoRA adapters to this model "
                "with these settings: remove lora_adapters and lora_root, or set engine=pytorch"
            )

    async def load(self, adapter: Adapter) -> None:
        if is_new := adapter.digest not in self._kept:
            if self._kept and sum(self._kept.values()) + adapter.num_bytes > self._max_kept:
                raise SpentError(f"TensorRT-LLM frees no adapter, and has read {len(self._kept)} of them")
            self._kept[adapter.digest] = adapter.num_bytes
        self._dropped.discard(adapter.digest)
        dropped = set(self._dropped)
        try:
            await asyncio.wrap_future(self._threads.submit(self._copy, adapter))
            await self._gate.probe(adapter)
        except AdapterError:
            if is_new:
                del self._kept[adapter.digest]
            raise
        except Exception as error:
            self._dropped.add(adapter.digest)
            await self._gate.probe()  # raises if the fault is the engine's
            raise UnreadableError(f"TensorRT-LLM could not load it: {one_line(error)}") from None
        for digest in dropped & self._dropped:  # by now, any aborted request of theirs has gone
            self._dropped.remove(digest)
            shutil.rmtree(self._folder / digest, ignore_errors=True)

    def drop(self, digest: str) -> None:
        """The library evicts it from the memory that `max_loras` reserves."""
        self._dropped.add(digest)

    def _copy(self, adapter: Adapter) -> None:
        updates = read_updates(read_exactly(adapter, self._config), self._targets, self._base)
        if (rank := max(len(update.down) for update in updates.values())) > self._config.max_lora_rank:
            raise AdapterError(f"its rank is {rank}, and max_lora_rank is {self._config.max_lora_rank}")
        self._write(adapter, updates)

    def _write(self, adapter: Adapter, updates: Mapping[str, Update]) -> None:
        tensors = {}
        for path, (down, up, scale) in updates.items():
            parent, _, name = path.rpartition(".")
            parts = [f"{parent}.{each}" for each in _FUSED.get(name, [name])]
            sizes = [self._targets[part].num_outputs for part in parts] if name in _FUSED else len(up)
            # The library multiplies by `lora_alpha`, and divides by this module's own rank.
            for part, rows in zip(parts, (up.float() * scale * len(down)).split(sizes), strict=True):
                tensors[f"base_model.model.model.{part}.lora_A.weight"] = down.to(torch.float32, copy=True)
                tensors[f"base_model.model.model.{part}.lora_B.weight"] = rows.clone()
        folder = self._folder / adapter.digest
        folder.mkdir(parents=True, exist_ok=True)
        save_file(tensors, folder / WEIGHTS)
        rank = max(len(update.down) for update in updates.values())
        (folder / CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": 1}))
        number = int(adapter.digest[:15], 16)  # the library takes a number that it knows for the same weights
        self._library.lora_requests[adapter.digest] = LoRARequest(adapter.digest, number, str(folder))

    def _is_applied(self, digest: str, targets: Mapping[str, Target]) -> bool:
        """Whether loud noise in these modules changes what the model says."""
        trial, rank = Adapter("trial", "", digest, 0), min(8, self._config.max_lora_rank)
        noise = partial(torch.randn, generator=torch.Generator().manual_seed(0))
        updates = {
            path: Update(noise(rank, inputs), noise(outputs, rank), inputs**-0.5)
            for path, (outputs, inputs, _) in targets.items()
            if path.rpartition(".")[2] not in _FUSED
        }
        self._write(trial, updates)
        self.drop(digest)
        try:
            results = [self._library.generate([0, 1, 0], 8, adapter=each).result() for each in (trial, None)]
        except (RequestError, LibraryRequestError):
            return False
        return bool(results[0].outputs[0].token_ids != results[1].outputs[0].token_ids)


def _list_targets(folder: Path, num_shards: int) -> dict[str, dict[str, Target]]:
    """The modules that the library may be able to adapt, in two groups, each under a digest for its trial."""
    outer = read_json(folder / "config.json")
    config = outer | (outer.get("text_config") or {})
    sizes: Any = [config.get(name) for name in ("num_hidden_layers", "hidden_size", "num_attention_heads")]
    if not all(isinstance(size, int) for size in sizes) or config.get("kv_lora_rank"):
        return {}
    num_layers, hidden, num_heads = sizes
    num_kv_heads, inner = config.get("num_key_value_heads") or num_heads, config.get("intermediate_size")
    groups = {}
    if isinstance(num_kv_heads, int) and num_kv_heads % num_shards == 0:
        head_size = config.get("head_dim") or hidden // num_heads
        query, key = head_size * num_heads, head_size * num_kv_heads
        outputs = {"q_proj": query, "k_proj": key, "v_proj": key, "qkv_proj": query + 2 * key}
        groups["1"] = {f"self_attn.{name}": Target(size, hidden) for name, size in outputs.items()}
        groups["1"]["self_attn.o_proj"] = Target(hidden, query)
    if isinstance(inner, int) and not any(value for name, value in config.items() if "experts" in name):
        outputs = {"gate_proj": inner, "up_proj": inner, "gate_up_proj": 2 * inner}
        groups["2"] = {f"mlp.{name}": Target(size, hidden) for name, size in outputs.items()}
        groups["2"]["mlp.down_proj"] = Target(hidden, inner)
    return {
        digest: {f"layers.{i}.{name}": each for i in range(num_layers) for name, each in modules.items()}
        for digest, modules in groups.items()
    }
