"""A replica's log as JSON lines, one for each event."""

import json
import logging
from datetime import datetime, timezone
from logging.handlers import RotatingFileHandler
from pathlib import Path

DIRECTORY_VARIABLE = "STOPLINE_LOG_DIR"  # set for each replica from `log_dir`

_MAX_BYTES, _NUM_BACKUPS = 2**29, 5  # as Ray's own files


class JsonLines(logging.Formatter):
    def __init__(self, **constants: str) -> None:
        super().__init__()
        self._constants = constants

    def format(self, record: logging.LogRecord) -> str:
        """A record of the `trail` holds many events, each with its own time."""
        notes = getattr(record, "notes", None) or [(record.created, None, record.getMessage())]
        shared = {"level": record.levelname, **self._constants}
        if record.exc_info and record.exc_info[0]:
            shared["exception"] = self.formatException(record.exc_info)
        lines = []
        for at, request_id, message in notes:
            if request_id is None and message.startswith("request ") and ": " in message:
                request_id, _, message = message.removeprefix("request ").partition(": ")
            time = datetime.fromtimestamp(at, timezone.utc).isoformat(timespec="milliseconds")
            lines.append(json.dumps({"time": time, **shared, "request_id": request_id, "message": message}))
        return "\n".join(lines)


def keep_json_lines(logger: logging.Logger, folder: str, stage: str, replica: str) -> None:
    handler = RotatingFileHandler(Path(folder, f"{stage}_{replica}.jsonl"), "a", _MAX_BYTES, _NUM_BACKUPS)
    handler.setFormatter(JsonLines(stage=stage, replica=replica))
    logger.addHandler(handler)
