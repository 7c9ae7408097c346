"""How the logits processor, inside a rank, tells the backend what it did.

TensorRT-LLM has no way back for it: an exception fails the whole batch, and logprobs are taken from the
edited logits. A datagram on a Unix socket is readable once it is sent, so always before its token arrives.
"""

import contextlib
import itertools
import socket
from collections.abc import Iterator
from functools import cache

import msgspec

from stopline.deployments.messages import Failure, Logprob

_MAX_BYTES = 2**17
_SEND_TIMEOUT_S = 5


class Report(msgspec.Struct, array_like=True):
    run: int
    position: int  # in the answer
    num_first_calls: int  # so far, that showed the processor no new token
    token_id: int = 0
    logprob: Logprob | None = None
    failure: Failure | None = None
    is_past_end: bool = False  # the grammar was already complete, and no ending id can say so
    is_lost: bool = False  # the library made a token without a call, so `position` cannot be trusted


@cache
def _sender() -> socket.socket:
    sender = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    sender.settimeout(_SEND_TIMEOUT_S)
    return sender


def send_report(path: str, report: Report) -> None:
    """Never raises. The backend accepts no token whose report is missing."""
    with contextlib.suppress(OSError):
        _sender().sendto(msgspec.msgpack.encode(report), path)


class ReportReceiver:
    def __init__(self, path: str) -> None:
        self.path = path
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(path)
        self._socket.setblocking(False)
        self._decode = msgspec.msgpack.Decoder(Report).decode
        self._buffer = memoryview(bytearray(_MAX_BYTES))
        self._runs: dict[int, dict[int, Report]] = {}
        self._run_numbers = itertools.count()

    def fileno(self) -> int:
        return self._socket.fileno()

    @contextlib.contextmanager
    def open_run(self) -> Iterator[int]:
        """A number for one call to the library. Its reports are kept until the block ends."""
        run = next(self._run_numbers)
        self._runs[run] = {}
        try:
            yield run
        finally:
            del self._runs[run]

    def collect(self) -> None:
        """A prompt in chunks reports its first position once for each. The last report is the true one."""
        with contextlib.suppress(BlockingIOError):
            while True:
                report = self._decode(self._buffer[: self._socket.recv_into(self._buffer)])
                if report.run in self._runs:
                    self._runs[report.run][report.position] = report

    def take(self, run: int, position: int) -> Report | None:
        self.collect()
        return self._runs[run].pop(position, None)

    def count_first_calls(self, run: int) -> int:
        self.collect()
        return max((report.num_first_calls for report in self._runs[run].values()), default=0)

    def close(self) -> None:
        self._socket.close()
