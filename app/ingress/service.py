"""All that an API sees of a model."""

from collections.abc import AsyncGenerator
from typing import NamedTuple, Protocol

from stopline.app.graph.settings import Settings
from stopline.deployments.messages import Delta, ModelInfo, Prompt, Request, Token

UNLOADED = "unloaded"  # the reason of a `FailedModel` that the operator has unloaded, in Triton's word


class Service(Protocol):
    """Every method raises `ServingError`, and `RequestError` when the request is at fault."""

    @property
    def settings(self) -> Settings: ...

    @property
    def model(self) -> ModelInfo:
        """Its `max_seq_len` is the engine's, once one has told it."""

    @property
    def is_full(self) -> bool:
        """Whether any request would now be refused for lack of room."""

    def generate(self, request: Request, delivered: Delta | None = None) -> AsyncGenerator[Delta, None]:
        """Yields the choices' deltas; when `request.stream` is off, one whole delta a choice, in order.

        A request with `pooling` gets one delta, with its vectors.
        Any refusal is raised before the first delta, so await that before sending a status. Closing the
        generator, or cancelling the task that waits on it, frees the request's place in the engine.
        A stream of one choice goes on exactly after `delivered`: its deltas from an earlier call, as one.
        """

    async def tokenize(self, prompt: Prompt) -> list[Token]:
        """The tokens that the model would see."""

    async def detokenize(self, token_ids: list[int], skip_special_tokens: bool = True) -> str: ...

    async def is_ready(self) -> bool:
        """Whether requests will be answered. True with no engine running; starts none."""


class CheckedModel(NamedTuple):
    settings: Settings  # with the engine, device and revision settled
    info: ModelInfo


class FailedModel(NamedTuple):
    """An entry of `models` that cannot be served, while the others are."""

    settings: Settings
    reason: str
