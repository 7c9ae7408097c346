"""The files that a request's images name: from data URLs, or fetched from the hosts that are allowed."""

import asyncio
import base64
import binascii
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from urllib.parse import unquote_to_bytes

import aiohttp
from yarl import URL

from stopline.deployments.messages import ImagePart
from stopline.deployments.messages.config import Limits
from stopline.deployments.messages.errors import RequestError, one_line
from stopline.deployments.model.images.decoding import BadImage
from stopline.deployments.preprocess.workers.cancellation import POLL_S, raise_if_cancelled

MAX_REDIRECTS = 5
_MAX_URL_LENGTH = 8192
_MAX_CONNECTIONS = 8
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"Accept": "image/*", "Accept-Encoding": "identity", "User-Agent": "stopline"}
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def refusal(part: ImagePart, problem: object) -> RequestError:
    return RequestError(f"the image at {part.field} {problem}", part.field)


class _TooMuch(Exception):
    """In all the files together, so leaving one out would not do."""


def read_files(
    parts: Sequence[ImagePart],
    hosts: Sequence[str],
    limits: Limits,
    on_fault: Callable[[ImagePart, BadImage], None],
) -> list[bytes]:
    """Blocks until it has them all. Where `on_fault` does not raise, that part's file is empty."""
    if len(parts) > limits.max_images:
        message = f"the request has {len(parts)} images, which is more than {limits.max_images} (max_images)"
        raise RequestError(message, parts[limits.max_images].field)
    sharers: defaultdict[str, list[ImagePart]] = defaultdict(list)
    for part in parts:
        sharers[part.url].append(part)

    def fail(url: str, error: BadImage) -> None:
        for part in sharers[url]:
            on_fault(part, error)

    try:
        files = _Reader(hosts, limits, fail).read(sharers)
        if sum(len(files[part.url]) for part in parts) > limits.max_total_image_size:  # with the repeats
            raise _TooMuch
    except _TooMuch:
        problem = f"brings the images to over {limits.max_total_image_size} bytes (max_total_image_size)"
        raise refusal(parts[-1], problem) from None
    return [files[part.url] for part in parts]


class _Reader:
    def __init__(self, hosts: Sequence[str], limits: Limits, fail: Callable[[str, BadImage], None]) -> None:
        self._hosts = hosts
        self._limits = limits
        self._fail = fail
        self._num_bytes = 0

    def read(self, urls: Collection[str]) -> dict[str, bytes]:
        """Nothing is fetched for a request that is refused anyway."""
        files, links = dict.fromkeys(urls, b""), {}
        for url in urls:
            try:
                if url.lstrip()[:5].lower() == "data:":
                    files[url] = self._decode(url)
                else:
                    links[url] = self._allow(url.strip())
            except BadImage as error:
                self._fail(url, error)
        if links:
            files.update(zip(links, asyncio.run(self._fetch_all(links)), strict=True))
        return files

    def _decode(self, url: str) -> bytes:
        """The media type is not believed, since clients often get it wrong."""
        header, _, text = url.partition(",")
        data = unquote_to_bytes(text.encode(errors="replace"))
        if header.strip().lower().endswith(";base64"):
            data = data.translate(_FROM_URL_SAFE, b" \t\r\n").rstrip(b"=")
            self._count(len(data) * 3 // 4, len(data) * 3 // 4)
            try:
                return base64.b64decode(data + b"=" * (-len(data) % 4), validate=True)
            except binascii.Error:
                raise BadImage("is not valid base64") from None
        self._count(len(data), len(data))
        return data

    def _allow(self, text: str, base: URL | None = None) -> URL:
        """The client is given this very object, so it cannot read another host out of the text."""
        try:
            url = URL(text if len(text) <= _MAX_URL_LENGTH else "")
            url = base.join(url) if base and text else url
            host, port = url.raw_host, url.port
        except ValueError:
            host = None
        if not host or url.scheme not in ("http", "https"):
            raise BadImage(
                "redirects to something other than an http or https URL"
                if base
                else "needs a data URL (data:image/png;base64,...) or an http or https URL"
            )
        if not self._hosts:
            raise BadImage("is a link, and this server fetches none: send a data URL, or set image_hosts")
        if not any(matches_host(entry, host, port) for entry in self._hosts):
            verb = "redirects to" if base else "is on"
            raise BadImage(f"{verb} {host[:100]!r}, port {port}, which is not in the server's image_hosts")
        return url

    async def _fetch_all(self, links: dict[str, URL]) -> list[bytes]:
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=_MAX_CONNECTIONS),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers=_HEADERS,
            auto_decompress=False,
        ) as session:
            tasks = [asyncio.create_task(self._fetch_one(session, *each)) for each in links.items()]
            fetching = asyncio.gather(*tasks)
            try:
                while not (await asyncio.wait([fetching], timeout=POLL_S))[0]:
                    raise_if_cancelled()
                return fetching.result()
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(fetching, *tasks, return_exceptions=True)

    async def _fetch_one(self, session: aiohttp.ClientSession, text: str, url: URL) -> bytes:
        timeout_s = self._limits.image_fetch_timeout_s
        try:
            return await asyncio.wait_for(self._fetch(session, url), timeout_s)
        except BadImage as error:
            self._fail(text, error)
        except asyncio.TimeoutError:
            self._fail(text, BadImage(f"did not arrive within {timeout_s:g} s (image_fetch_timeout_s)"))
        except (aiohttp.ClientError, OSError, ValueError) as error:
            self._fail(text, BadImage(f"cannot be fetched: {one_line(error)}"))
        return b""

    async def _fetch(self, session: aiohttp.ClientSession, url: URL) -> bytes:
        for _ in range(MAX_REDIRECTS + 1):
            async with session.get(url, allow_redirects=False) as response:
                if response.status in _REDIRECTS:
                    url = self._allow(response.headers.get("Location", ""), url)
                    continue
                if response.status != 200:
                    raise BadImage(f"cannot be fetched: its host answered {response.status}")
                self._count(response.content_length or 0, 0)
                data = bytearray()
                async for piece in response.content.iter_any():
                    data += piece
                    self._count(len(data), len(piece))
                return bytes(data)
        raise BadImage(f"redirects more than {MAX_REDIRECTS} times")

    def _count(self, file_size: int, num_new: int) -> None:
        if file_size > self._limits.max_image_size:
            raise BadImage(f"has more than {self._limits.max_image_size} bytes (max_image_size)")
        self._num_bytes += num_new
        if self._num_bytes > self._limits.max_total_image_size:
            raise _TooMuch


def matches_host(entry: str, host: str, port: int | None) -> bool:
    listed = URL(f"http://{entry.removeprefix('*.')}")
    name, host = str(listed.raw_host).rstrip("."), host.rstrip(".")
    is_named = host.endswith(f".{name}") if entry.startswith("*.") else host == name
    return is_named and listed.explicit_port in (None, port)
