"""Carries tokens between stages, beside the Serve call that carries their request.

A caller subscribes to its `Inbox` and names the subscription's `Route` in its call. The callee sends rows
through its `Outbox`, where all rows for one inbox that are sent in one pass of the event loop share a frame.
The call's result says how many rows to expect.
"""

from stopline.deployments.channel.inbox import Inbox, Subscription
from stopline.deployments.channel.outbox import Outbox, Sender

__all__ = ["Inbox", "Outbox", "Sender", "Subscription"]
