"""The HTTP app on a real loopback socket in the test's own loop, with real clients."""

import asyncio
import contextlib
import json
import socket
import tempfile
from types import SimpleNamespace

import anthropic
import httpx
import openai
import uvicorn

from stopline.app.api.http.keys import Keys
from stopline.app.api.registry import ModelRegistry
from stopline.app.api.routes import make_http_app
from stopline.app.graph.settings import Settings
from stopline.app.store.client import Store
from stopline.app.store.config import StoreConfig
from stopline.app.store.worker import Worker
from stopline.deployments.messages import Delta, Finish, ModelInfo, Token

WEATHER = {
    "name": "weather",
    "description": "The weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}
END = Delta(0, finish=Finish(reason="stop", prompt_tokens=1, completion_tokens=1))
HANG = object()


class ScriptedService:
    """Plays `script`: yields each delta, raises each exception, and waits for ever at `HANG`."""

    def __init__(self, *script, **settings):
        self.settings = Settings.parse({"model": "scripted", **settings})
        self.model = ModelInfo(identity="", max_seq_len=64, vocab_size=64, eos_token_ids=())
        self.script = script or [END]
        self.requests = []
        self.num_open = 0
        self.ready = True
        self.is_full = False

    async def generate(self, request, delivered=None):
        self.requests.append(request)
        self.num_open += 1
        try:
            for step in self.script:
                if step is HANG:
                    await asyncio.Event().wait()
                if isinstance(step, Exception):
                    raise step
                yield step
        finally:
            await asyncio.sleep(0)
            self.num_open -= 1

    async def tokenize(self, prompt):
        return [Token(1, b"a")]

    async def is_ready(self):
        return self.ready


def as_fleet(service):
    return service if isinstance(service, ModelRegistry) else ModelRegistry.of(service)


@contextlib.asynccontextmanager
async def serving(service, api_key=None, keys_file=None, store=None, **options):
    """`store` is a dict of its settings, and by default names a fresh one. Give two servers the same."""
    models = as_fleet(service)
    with tempfile.TemporaryDirectory() as folder:
        config = StoreConfig(**{"store_url": f"sqlite:///{folder}/store.db", **(store or {})})
        worker = Worker(Store(config), models.list_origins)
        app = make_http_app(models, Keys(api_key, keys_file), worker=worker, **options)
        worker.open()
        try:
            async with _listening(app) as api:
                api.service, api.worker, api.store = service, worker, worker.store
                yield api
        finally:
            await worker.stop()
            worker.store.close()


@contextlib.asynccontextmanager
async def _listening(app):
    config = uvicorn.Config(app, lifespan="off", log_config=None, interface="asgi3", ws="none")
    config.load()
    server = uvicorn.Server(config)
    server.lifespan = config.lifespan_class(config)
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    await server.startup([listener])
    port = listener.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    try:
        async with httpx.AsyncClient(base_url=url, timeout=30, verify=False, trust_env=False) as http:
            yield SimpleNamespace(url=url, port=port, http=http)
    finally:
        server.servers[0].close()


@contextlib.asynccontextmanager
async def with_clients(api):
    """Both clients check each reply against their own types."""
    options = {"api_key": "unused", "max_retries": 0, "_strict_response_validation": True}
    # Loading the certificates would take longer than most tests do.
    first, second = (each.DefaultAsyncHttpxClient(verify=False) for each in (openai, anthropic))
    async with (
        openai.AsyncOpenAI(base_url=f"{api.url}/v1", http_client=first, **options) as api.openai,
        anthropic.AsyncAnthropic(base_url=api.url, http_client=second, **options) as api.anthropic,
    ):
        yield api


def said(text):
    return [{"role": "user", "content": text}]


def events(text):
    return [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: {")]
