"""Carries the calls between stages, and their tokens.

Each replica has a `Server`, and each caller keeps one connection to every replica of a stage, in a `Pool`.
A call is an argument, any number of rows and feedback messages, and a result. All that one pass of the event
loop has for one connection shares a frame, so the cost of a write does not grow with the batch.
"""

from stopline.deployments.channel.client import Call, Peer
from stopline.deployments.channel.pool import Listing, Pool
from stopline.deployments.channel.server import Handler, IncomingCall, Server
from stopline.deployments.channel.tls import Address

__all__ = ["Address", "Call", "Handler", "IncomingCall", "Listing", "Peer", "Pool", "Server"]
