"""The lines that follow each request through the stages' logs.

They are gathered, and logged as one record a few times a second. A record for each would pass through Serve's
handlers, Ray's log monitor, the GCS and the driver, which together cost as much as serving the request.
"""

import logging
import threading
import time

logger = logging.getLogger("ray.serve")

GATHER_S = 0.25

_lock = threading.Lock()
_notes: list[tuple[float, str, str]] = []


def note(request_id: str, text: str) -> None:
    """`text` is one line, with any user's text escaped."""
    with _lock:
        _notes.append((time.time(), request_id, text))
        if len(_notes) == 1:
            timer = threading.Timer(GATHER_S, flush)  # a loop that hangs must not take its last lines along
            timer.daemon = True
            timer.start()


def flush() -> None:
    with _lock:
        notes = _notes.copy()
        _notes.clear()
    if notes:
        logger.info(
            "\n".join(f"{_show(at)} request {request_id}: {text}" for at, request_id, text in notes),
            extra={"notes": notes},
        )


def _show(at: float) -> str:
    return f"{time.strftime('%H:%M:%S', time.localtime(at))},{int(at % 1 * 1000):03}"
