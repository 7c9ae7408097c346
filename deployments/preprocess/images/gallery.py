"""Checks a request's pictures, and learns the text that stands for each. A later turn finds both done."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from PIL import Image

from stopline.deployments.config import Limits
from stopline.deployments.messages import ImagePart
from stopline.deployments.model.pictures import BadImage, decode
from stopline.deployments.model.processor import Processor
from stopline.deployments.preprocess.images.sources import read_files, refusal

_MAX_DECODING = 2  # at once; one takes up to 16 bytes a pixel
_MAX_KNOWN_FILES = 2**14
_MAX_KNOWN_SIZES = 256

Size = tuple[int, int]


class Picture(NamedTuple):
    data: bytes
    digest: bytes
    text: str  # what the processor puts in the placeholder's place


class Gallery:
    """Thread-safe."""

    def __init__(self, processor: Processor, hosts: Sequence[str], limits: Limits) -> None:
        self._hosts = hosts
        self._limits = limits
        self._decoding = threading.Semaphore(_MAX_DECODING)
        self._lock = threading.Lock()
        self._sizes: OrderedDict[tuple[str, bytes], Size] = OrderedDict()
        expanding = threading.Lock()  # a processor may change its tokenizer's settings

        @lru_cache(_MAX_KNOWN_SIZES)
        def expand(size: Size) -> str:
            """It depends on the size alone. The engine, which has the pixels, checks that."""
            with expanding:
                return processor.expand(Image.new("RGB", size, "white"))

        self._expand = expand

    def open(self, parts: Sequence[ImagePart], tenant: str) -> list[Picture]:
        """Raises `RequestError`."""
        pictures = []
        for part, data in zip(parts, read_files(parts, self._hosts, self._limits), strict=True):
            digest = hashlib.sha256(data).digest()
            try:
                pictures.append(Picture(data, digest, self._expand(self._measure(data, (tenant, digest)))))
            except BadImage as error:
                raise refusal(part, error) from None
        return pictures

    def _measure(self, data: bytes, key: tuple[str, bytes]) -> Size:
        """Decodes the whole file, so that an engine is never the first to meet a damaged one."""
        if (size := self._sizes.get(key)) is None:
            with self._decoding:
                size = decode(data, self._limits.max_image_pixels).size
            with self._lock:
                self._sizes[key] = size
                if len(self._sizes) > _MAX_KNOWN_FILES:
                    self._sizes.popitem(last=False)
        return size
