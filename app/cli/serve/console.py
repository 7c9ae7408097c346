"""What `stopline serve` prints."""

import json
import re
import shlex
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from stopline.app.cli.serve.addresses import Addresses
from stopline.app.graph.settings import API_KEY_VARIABLE
from stopline.app.ingress.service import CheckedModel, FailedModel
from stopline.deployments.engine.simulated.config import NOTICE

DRAINING = "Letting open requests finish. Ctrl-C again stops at once."
_LOG_PROGRESS_EVERY_S = 10

# Ray puts a worker's name before each line that it relays; Serve's format ends its own prefix with " -- ".
_STAGE_LINE = re.compile(r"\(ServeReplica:[^:]+:(?P<stage>[\w-]+) pid=\d+\)\S* (?P<text>.*)")
_PROBLEM = re.compile(r"(?:WARNING|ERROR|CRITICAL) .*? -- (?P<message>.*)")

_EXAMPLES = {
    "generate": ("/v1/completions", {"prompt": "Machine learning is", "max_tokens": 64, "stop": "."}),
    "embed": ("/v1/embeddings", {"input": "A cat sat."}),
    "rerank": ("/v1/rerank", {"query": "Who sat?", "documents": ["A dog ran.", "A cat sat."]}),
}


class Console:
    def __init__(self, verbose: bool) -> None:
        self.is_serving = False
        self.is_verbose = verbose
        self._started_at = time.monotonic()
        self._shown_at = self._started_at
        self._redraws = sys.stderr.isatty() and not verbose

    def say(self, text: str) -> None:
        """Progress and problems go to standard error, so that standard output has only the banner."""
        print(f"{self._erase}{text}", file=sys.stderr, flush=True)

    def step(self, text: str) -> None:
        self.say(f"{self._clock} {text}")

    def tick(self) -> None:
        """Shows on a terminal that the present step is still running."""
        if self._redraws:
            print(f"{self._erase}{self._clock} ", end="", file=sys.stderr, flush=True)

    def show_progress(self, text: str) -> None:
        """In place on a terminal, and now and then in a log."""
        if self._redraws:
            print(f"{self._erase}{self._clock} {text}", end="", file=sys.stderr, flush=True)
        elif time.monotonic() >= self._shown_at + _LOG_PROGRESS_EVERY_S:
            self._shown_at = time.monotonic()
            self.step(text)

    def relay(self, log: Iterable[str]) -> None:
        """Shows the stages' warnings and errors. Those of a failed start are left to its one line."""
        for line in log:
            if self.is_verbose:
                self.say(line.rstrip("\n"))
            elif (
                self.is_serving
                and (found := _STAGE_LINE.search(line))
                and (problem := _PROBLEM.match(found["text"]))
            ):
                self.say(f"{time.strftime('%H:%M:%S')} {found['stage']}: {problem['message']}")

    @property
    def _clock(self) -> str:
        return f"[{time.monotonic() - self._started_at:3.0f} s]"

    @property
    def _erase(self) -> str:
        return "\r\x1b[K" if self._redraws else ""


def _describe(model: CheckedModel | FailedModel) -> list[tuple[str, str]]:
    settings = model.settings
    if isinstance(model, FailedModel):
        return [("Not served", f"{settings.model_names[0]}: {model.reason}")]
    ranks = f"{settings.num_ranks} rank{'s' if settings.num_ranks > 1 else ''}"
    engine = f"{settings.engine} on {settings.device}, {ranks}"
    if settings.engine == "simulated":
        engine = f"simulated ({settings.profile_name}): {NOTICE}"
    return [("Model", settings.model_names[0]), ("Engine", engine)]


def make_banner(
    models: Sequence[CheckedModel | FailedModel], addresses: Addresses, logs: Path, has_key: bool
) -> str:
    places = {
        "Playground": f"{addresses.url}/",
        "HTTP": f"{addresses.http} (OpenAI and Anthropic at /v1, Triton at /v2, /metrics)",
        "gRPC": f"{addresses.grpc} (Triton)",
        "Logs": str(logs),
    }
    path, fields = _EXAMPLES[next(model.info.task for model in models if isinstance(model, CheckedModel))]
    body = json.dumps(fields)
    key = f' -H "Authorization: Bearer ${API_KEY_VARIABLE}"' if has_key else ""
    curl = f"curl {shlex.quote(addresses.url + path)}{key} -d {shlex.quote(body)}"
    rows = [*(row for model in models for row in _describe(model)), *places.items()]
    table = "\n".join(f"  {name:<12}{value}" for name, value in rows)
    return f"\n{table}\n\n  {curl}\n\nCtrl-C lets open requests finish, then stops."
