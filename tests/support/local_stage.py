"""A stage's replicas and a caller's pool of them, all on the test's own loop."""

import asyncio

from msgspec.structs import replace

from stopline.deployments.channel import Pool, Server


class LocalStage:
    def __init__(self, name, patience_s=30, wake=None):
        self.pool = Pool(name, patience_s, wake)
        self.servers = []
        self.listings = {}
        self._starting = []

    def add(self, handlers, is_auxiliary=False):
        """Starts a replica. Await the result for its address."""
        self.servers.append(server := Server(handlers))
        self._starting.append(asyncio.create_task(self._start(server, str(len(self.servers)), is_auxiliary)))
        return self._starting[-1]

    def close(self):
        self.pool.close()
        for server, starting in zip(self.servers, self._starting, strict=True):
            if not starting.cancel():
                server.close()

    async def _start(self, server, name, is_auxiliary):
        self.listings[name] = replace(await server.listen("127.0.0.1"), is_auxiliary=is_auxiliary)
        self.pool.update(dict(self.listings))
        return self.listings[name]
