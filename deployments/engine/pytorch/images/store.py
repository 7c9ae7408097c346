"""Has pictures encoded on a thread of their own, so that the running streams go on, and keeps the results."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from weakref import WeakValueDictionary

from stopline.deployments.engine.pytorch.runtime.background import Background
from stopline.deployments.engine.scheduling.image_layout import EncodedImage, ImageLayout
from stopline.deployments.fleet.queues.fairness import FairSemaphore
from stopline.deployments.messages import PromptImage, SequenceRequest
from stopline.deployments.messages.errors import RequestError

Encode = Callable[[PromptImage], EncodedImage]  # raises `ServingError`
_Key = tuple[bytes, bytes]  # with the cache seed, so that timing tells no tenant of another's pictures

_HEARTBEAT_S = 0.25
_POLL_S = 0.02


def refusing(reason: str) -> Encode:
    def refuse(image: PromptImage) -> EncodedImage:
        raise RequestError(f"The PyTorch engine cannot show images to this model: {reason}", "messages")

    return refuse


class ImageStore:
    """A sequence holds its pictures until it ends, so a preempted one never needs the encoder."""

    def __init__(
        self,
        encode: Encode | None,
        max_bytes: int,
        has_work: Callable[[], bool],
        on_progress: Callable[[], None],
    ) -> None:
        self._encode = encode or refusing("it was loaded for text only.")
        self._max_bytes = max_bytes
        self._has_work = has_work
        self._on_progress = on_progress
        self._recent: OrderedDict[_Key, EncodedImage] = OrderedDict()  # least recently used first
        self._recent_bytes = 0
        self._alive: WeakValueDictionary[_Key, EncodedImage] = (
            WeakValueDictionary()
        )  # and those that are held
        self._running: dict[_Key, asyncio.Future[EncodedImage]] = {}
        self._encoder_slot = FairSemaphore(1)
        self._thread = Background(1, thread_name_prefix="images")

    async def lay_out(self, request: SequenceRequest) -> ImageLayout:
        return ImageLayout(request.images, [await self._get(image, request) for image in request.images])

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    async def _get(self, image: PromptImage, request: SequenceRequest) -> EncodedImage:
        key = (request.cache_seed, image.digest)
        if (encoded := self._alive.get(key)) is None:
            async with self._encoder_slot.enter(request.queue_key):
                encoded = self._alive.get(key) or await self._make(key, image)
        self._keep(key, encoded)
        return encoded

    async def _make(self, key: _Key, image: PromptImage) -> EncodedImage:
        while self._has_work() and self._is_overfull():  # the encoder must not run far ahead of the model
            await asyncio.sleep(_POLL_S)
        if (running := self._running.get(key)) is None:
            running = self._running[key] = asyncio.wrap_future(self._thread.submit(self._encode, image))
            running.add_done_callback(partial(self._finish, key))
        while not running.done():  # a slow picture must not pass for a hung engine
            await asyncio.wait([running], timeout=_HEARTBEAT_S)
            self._on_progress()
        return running.result()

    def _finish(self, key: _Key, running: "asyncio.Future[EncodedImage]") -> None:
        """Even if its client has left, which may well try again."""
        del self._running[key]
        if not running.cancelled() and running.exception() is None:
            self._keep(key, running.result())

    def _keep(self, key: _Key, encoded: EncodedImage) -> None:
        if key not in self._recent:
            self._recent[key] = self._alive[key] = encoded
            self._recent_bytes += len(encoded.features)
        self._recent.move_to_end(key)
        while self._recent_bytes > self._max_bytes:
            self._recent_bytes -= len(self._recent.popitem(last=False)[1].features)

    def _is_overfull(self) -> bool:
        evicted_bytes = sum(len(each.features) for each in self._alive.values()) - self._recent_bytes
        return evicted_bytes > self._max_bytes
