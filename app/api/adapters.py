"""Gives each name in a LoRA catalog a `Service`, so that the APIs see an adapter as one more model."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import lru_cache, partial

from msgspec.structs import replace

from stopline.app.ingress.service import Service
from stopline.deployments.engine.lora.catalog import Catalog
from stopline.deployments.messages import Delta, ModelInfo, Prompt, Request, Token

_NUM_KEPT = 4096


class AdaptedService:
    """A `Service` around the base model's. Replies carry the adapter's name."""

    def __init__(self, base: Service, catalog: Catalog, name: str) -> None:
        self.settings = base.settings.model_copy(update={"served_model_names": (name,)})
        self.parent = base.settings.model_names[0]
        self.base = base
        self._catalog = catalog
        self._name = name

    @property
    def model(self) -> ModelInfo:
        return self.base.model

    @property
    def is_full(self) -> bool:
        return self.base.is_full

    async def attach(self, request: Request) -> Request:
        """Pins the request to the adapter's files as they are, unless it is pinned."""
        return replace(request, adapter=request.adapter or await self._catalog.describe(self._name))

    async def generate(self, request: Request, delivered: Delta | None = None) -> AsyncGenerator[Delta, None]:
        async with aclosing(self.base.generate(await self.attach(request), delivered)) as deltas:
            async for delta in deltas:
                yield delta

    async def tokenize(self, prompt: Prompt) -> list[Token]:
        return await self.base.tokenize(prompt)

    async def detokenize(self, token_ids: list[int], skip_special_tokens: bool = True) -> str:
        return await self.base.detokenize(token_ids, skip_special_tokens)

    async def is_ready(self) -> bool:
        return await self.base.is_ready()


class Adapters:
    """One model's. `service` gives the same object for a name each time, since statistics are kept by it."""

    def __init__(self, base: Service) -> None:
        self.catalog = Catalog(base.settings)
        self.service = lru_cache(_NUM_KEPT)(lambda name: AdaptedService(base, self.catalog, name))
        self.is_base_of = partial(self.catalog.is_trained_on, model=base.settings.model)
