"""Data URLs, and fetching from two servers of the test's own, of which one is not listed."""

import asyncio
import base64
from types import SimpleNamespace
from urllib.parse import quote, quote_from_bytes

import pytest
from aiohttp import test_utils, web
from pydantic import ValidationError

from stopline.deployments.messages import ImagePart, QueueKey
from stopline.deployments.messages.config import Limits, ModelConfig
from stopline.deployments.messages.errors import RequestError
from stopline.deployments.preprocess.images.sources import matches_host, read_files, refusal
from stopline.deployments.preprocess.workers.threads import FairThreadPool
from tests.support.waiting import eventually

DATA = bytes(range(256))
ENCODED = base64.b64encode(DATA).decode()


def refuse(part, error):
    raise refusal(part, error)


async def read(*urls, hosts=(), **limits):
    parts = [ImagePart(url=url, kind="image", field=f"part[{place}]") for place, url in enumerate(urls)]
    return await asyncio.to_thread(read_files, parts, hosts, Limits(**limits), refuse)


def make_server(paths):
    async def answer(request):
        paths.append(request.path)
        match request.path:
            case "/picture":
                return web.Response(body=DATA)
            case "/moved":
                return web.Response(status=302, headers={"Location": request.query["to"]})
            case "/loop":
                return web.Response(status=307, headers={"Location": "/loop"})
            case "/endless":
                response = web.StreamResponse()
                await response.prepare(request)
                for _ in range(200):
                    await response.write(b"x" * 100)
                    await asyncio.sleep(0.01)
        return web.Response(status=404)

    app = web.Application()
    app.router.add_get("/{path}", answer)
    return test_utils.TestServer(app, host="127.0.0.1")


@pytest.fixture
async def sites():
    paths, other_paths = [], []
    async with make_server(paths) as listed, make_server(other_paths) as other:
        yield SimpleNamespace(
            url=f"http://127.0.0.1:{listed.port}",
            hosts=[f"127.0.0.1:{listed.port}"],
            paths=paths,
            other=f"127.0.0.1:{other.port}",
        )
    assert not other_paths


@pytest.mark.parametrize(
    "url",
    [
        f"data:image/png;base64,{ENCODED}",
        f" DATA:application/octet-stream;charset=utf-8;BASE64,{ENCODED.rstrip('=')}\n",
        f"data:;base64,{base64.encodebytes(DATA).decode()}",
        f"data:image/png;base64,{base64.urlsafe_b64encode(DATA).decode()}",
        f"data:image/png;base64,{quote(ENCODED, safe='')}",
        f"data:image/png,{quote_from_bytes(DATA)}",
    ],
    ids=range(6),
)
async def test_data_urls_as_clients_write_them(url):
    assert await read(url) == [DATA]


@pytest.mark.parametrize(
    ("urls", "limits", "problem"),
    [
        (["data:image/png;base64,@@@@"], {}, r"part\[0\] is not valid base64"),
        (["data:image/png;base64,é\ud800"], {}, "not valid base64"),
        ([""], {}, "needs a data URL"),
        (["cat.png"], {}, "needs a data URL"),
        (["file:///cat.png"], {}, "needs a data URL"),
        (["http://[broken"], {}, "needs a data URL"),
        ([f"data:;base64,{ENCODED}"], {"max_image_size": 255}, "max_image_size"),
        ([f"data:;base64,{ENCODED}"] * 2, {"max_total_image_size": 511}, "max_total_image_size"),
        (["nothing is read"] * 3, {"max_images": 2}, "3 images.*max_images"),
    ],
    ids=range(9),
)
async def test_refusals(urls, limits, problem):
    with pytest.raises(RequestError, match=problem):
        await read(*urls, **limits)


async def test_fetching_is_off_by_default(sites):
    with pytest.raises(RequestError, match=r"fetches none.*image_hosts"):
        await read(f"{sites.url}/picture")
    assert not sites.paths


async def test_a_download_ends_with_its_caller(sites):
    part = ImagePart(url=f"{sites.url}/endless", kind="image", field="here")
    ends = []

    def fetch():
        try:
            read_files([part], sites.hosts, Limits(), refuse)
        except BaseException as error:
            ends.append(type(error))

    fetching = asyncio.create_task(FairThreadPool("test").run(QueueKey(), fetch))
    await eventually(lambda: sites.paths)
    fetching.cancel()
    await eventually(lambda: ends == [asyncio.CancelledError])


async def test_a_listed_host_is_asked_once_for_each_url(sites):
    urls = [f"{sites.url}/picture", f"{sites.url}/moved?to=/picture", f"{sites.url}/picture"]
    assert await read(*urls, hosts=sites.hosts) == [DATA] * 3
    assert sorted(sites.paths) == ["/moved", "/picture", "/picture"]


@pytest.mark.parametrize(
    ("url", "limits", "problem"),
    [
        ("http://{other}/picture", {}, "is on '127.0.0.1'.*not in the server's image_hosts"),
        ("{url}@{other}/picture", {}, "not in the server's image_hosts"),
        ("{url}/moved?to=http://{other}/picture", {}, "redirects to '127.0.0.1'"),
        ("{url}/moved?to=//{other}/picture", {}, "redirects to '127.0.0.1'"),
        ("{url}/moved?to=file:///cat.png", {}, "redirects to something other"),
        ("{url}/loop", {}, "redirects more than 5 times"),
        ("{url}/missing", {}, "answered 404"),
        ("{url}/picture", {"max_image_size": 255}, "max_image_size"),
        ("{url}/endless", {"max_image_size": 255}, "max_image_size"),
        ("{url}/endless", {"image_fetch_timeout_s": 0.05}, "image_fetch_timeout_s"),
    ],
)
async def test_refused_fetches(sites, url, limits, problem):
    with pytest.raises(RequestError, match=problem):
        await read(url.format(url=sites.url, other=sites.other), hosts=sites.hosts, **limits)


@pytest.mark.parametrize(
    ("entry", "host", "port", "expected"),
    [
        ("Pictures.test", "pictures.test.", 8443, True),
        ("pictures.test", "my.pictures.test", 443, False),
        ("pictures.test:443", "pictures.test", 80, False),
        ("pictures.test:80", "pictures.test", 443, False),
        ("*.pictures.test", "a.b.pictures.test", 443, True),
        ("*.pictures.test", "mypictures.test", 443, False),
        ("[::1]:81", "::1", 81, True),
    ],
)
def test_the_list_of_hosts(entry, host, port, expected):
    (listed,) = ModelConfig(image_hosts=entry if entry[0] != "[" else [entry]).image_hosts
    assert matches_host(listed, host, port) == expected


@pytest.mark.parametrize("entry", ["https://pictures.test", "*", "pictures.test/path", "pictures.test:99999"])
def test_an_entry_must_be_a_host(entry):
    with pytest.raises(ValidationError, match="host:port"):
        ModelConfig(image_hosts=entry)
