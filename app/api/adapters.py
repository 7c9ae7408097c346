"""A LoRA adapter as a model of its own."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import lru_cache
from pathlib import PurePosixPath
from typing import Any

from msgspec.structs import replace

from stopline.app.ingress.service import Service
from stopline.deployments.engine.lora.catalog import Catalog
from stopline.deployments.messages import Delta, Request
from stopline.deployments.messages.errors import RequestError
from stopline.deployments.messages.pooling import PoolingRequest, Vectors

_NUM_KEPT = 4096


class AdaptedService:
    """A `Service` around the base model's. Replies carry the adapter's name."""

    def __init__(self, base: Service, catalog: Catalog, name: str) -> None:
        self.settings = base.settings.model_copy(update={"served_model_names": (name,)})
        self.parent = base.settings.model_names[0]
        self._base = base
        self._catalog = catalog
        self._name = name

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)

    async def generate(self, request: Request) -> AsyncGenerator[Delta, None]:
        adapter = await self._catalog.describe(self._name)
        async with aclosing(self._base.generate(replace(request, adapter=adapter))) as deltas:
            async for delta in deltas:
                yield delta

    async def pool(self, request: PoolingRequest) -> Vectors:
        """The base's refusal would name it, and the caller's key may be for the adapter alone."""
        raise RequestError(f"model {self._name!r} is an adapter, and only generates text", "model")


class Adapters:
    """One model's. `service` gives the same object for a name each time, since statistics are kept by it."""

    def __init__(self, base: Service) -> None:
        self.catalog = Catalog(base.settings)
        self.service = lru_cache(_NUM_KEPT)(lambda name: AdaptedService(base, self.catalog, name))
        self._model = PurePosixPath(base.settings.model).name

    def is_base_of(self, name: str) -> bool:
        """By the last part of the path, since the trainer may have had a copy of the model elsewhere."""
        return PurePosixPath(self.catalog.base_model(name) or "").name == self._model
