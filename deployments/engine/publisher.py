"""Sends a group's reports to the routers that follow it."""

import asyncio

from stopline.deployments.channel import IncomingCall
from stopline.deployments.fleet.reporter import REPORT_EVERY_S, Reporter
from stopline.deployments.messages.reports import GroupInfo


class Publisher:
    """News waits a moment for more, so a report's cost is shared by all that happened in that time."""

    def __init__(self, info: GroupInfo) -> None:
        self.reporter = Reporter(info, self._publish_soon)
        self._loop = asyncio.get_running_loop()
        self._followers: set[IncomingCall] = set()

    async def follow(self, router: int, caller: IncomingCall) -> None:
        self.publish()
        caller.send(self.reporter.snapshot())
        self._followers.add(caller)
        try:
            await self._loop.create_future()
        finally:
            self._followers.remove(caller)
            self.reporter.forget_router(router)

    def publish(self) -> None:
        if self.reporter.has_news:
            report = self.reporter.report()
            for caller in self._followers:
                caller.send(report)

    def _publish_soon(self) -> None:
        self._loop.call_later(REPORT_EVERY_S, self.publish)
