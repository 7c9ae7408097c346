"""Checks a request's pictures, and learns the text that stands for each. A later turn finds both done."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from stopline.deployments.messages import ImagePart
from stopline.deployments.messages.config import Limits
from stopline.deployments.model.images.decoding import LARGE_PIXELS, BadImage, Size, measure, read_header
from stopline.deployments.model.images.expansion import expand_blank, find_arithmetic
from stopline.deployments.model.images.processor import ImageTextProcessor
from stopline.deployments.preprocess.images.sources import read_files, refusal
from stopline.deployments.preprocess.text.encoder import TooManyTokens
from stopline.deployments.preprocess.workers.cancellation import holding, raise_if_cancelled
from stopline.deployments.preprocess.workers.processes import TooCostly, WorkerPool, run_in_worker

_MAX_LARGE = 2  # pictures in memory at once
_run_large = WorkerPool().run  # their own, so that a small picture does not find the started workers taken
_MAX_KNOWN_READINGS = 2**15
_MAX_KNOWN_SIZES = 256

_Read = Callable[[bytes, int], Size]


class Picture(NamedTuple):
    data: bytes
    digest: bytes
    text: str  # what the processor puts in the placeholder's place


class _File(NamedTuple):
    data: bytes
    digest: bytes
    tenant: str  # none learns from timing what another has sent


class ImageInspector:
    """Thread-safe."""

    def __init__(self, processor: ImageTextProcessor, hosts: Sequence[str], limits: Limits) -> None:
        self._processor = processor
        self._hosts = hosts
        self._limits = limits
        self._arithmetic = find_arithmetic(processor)
        self._expand_blank = lru_cache(_MAX_KNOWN_SIZES)(lambda size, tenant: expand_blank(processor, size))
        self._large = threading.Semaphore(_MAX_LARGE)
        self._lock = threading.Lock()
        self._readings: OrderedDict[tuple[_Read, bytes, str], Size | str] = OrderedDict()

    def open(self, parts: Sequence[ImagePart], tenant: str, limit: int | None) -> list[Picture | BadImage]:
        """What is wrong with a picture of the history is returned, and with a new one raised.

        Raises `TooManyTokens` once the pictures alone have more than `limit`, mostly from their headers.
        """
        faults: dict[ImagePart, BadImage] = {}

        def on_fault(part: ImagePart, error: BadImage) -> None:
            if part.is_new:
                raise refusal(part, error) from None
            faults[part] = error

        def expand_each(expand: Callable[[_File], str]) -> Iterator[tuple[ImagePart, Picture]]:
            num_tokens = 0
            for part, file in zip(parts, files, strict=True):
                raise_if_cancelled()
                try:
                    text = "" if part in faults else expand(file)
                except BadImage as error:
                    on_fault(part, error)
                    continue
                num_tokens += text.count(self._processor.slot)
                if limit is not None and num_tokens > limit:
                    raise TooManyTokens(f"at least {num_tokens} tokens in its images")
                yield part, Picture(file.data, file.digest, text)

        files = [
            _File(data, hashlib.sha256(data).digest(), tenant)
            for data in read_files(parts, self._hosts, self._limits, on_fault)
        ]
        list(expand_each(self._estimate))
        pictures = dict(expand_each(self._expand))
        return [faults.get(part) or pictures[part] for part in parts]

    def _estimate(self, file: _File) -> str:
        size = self._read(read_header, file)
        return min(map(self._arithmetic, (size, size[::-1])), key=len) if self._arithmetic else ""

    def _expand(self, file: _File) -> str:
        """Decodes the whole file, so that an engine is never the first to meet a damaged one."""
        width, height = self._read(read_header, file)
        room = self._large if width * height > LARGE_PIXELS else None
        size = self._read(measure, file, room)
        if self._arithmetic:
            return self._arithmetic(size)
        with holding(room):
            return self._expand_blank(size, file.tenant)

    def _read(self, read: _Read, file: _File, room: threading.Semaphore | None = None) -> Size:
        key = (read, file.digest, file.tenant)
        if (reading := self._readings.get(key)) is None:
            run = _run_large if room else run_in_worker
            try:
                with holding(room):
                    reading = tuple(run(read, file.data, self._limits.max_image_pixels))
            except TooCostly:
                raise BadImage("takes too much time or memory to decode") from None
            except ValueError as error:
                reading = str(error)
            with self._lock:
                self._readings[key] = reading
                if len(self._readings) > _MAX_KNOWN_READINGS:
                    self._readings.popitem(last=False)
        if isinstance(reading, str):
            raise BadImage(reading)
        return reading
