"""What the stages measure. No label holds users' text, and nothing is recorded per token."""

from dataclasses import dataclass
from typing import Literal, Protocol

# The usual targets are bounds, so that the share within one is exact.
_SECONDS = (
    *(0.005, 0.01, 0.02, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.25, 0.35, 0.5, 0.75),
    *(1, 1.5, 2, 2.5, 3, 4, 5, 7.5, 10, 15, 30, 60, 120, 300),
)
_TOKEN_SECONDS = (
    *(0.0025, 0.005, 0.0075, 0.01, 0.0125, 0.015, 0.0175, 0.02, 0.0225, 0.025, 0.03, 0.04, 0.05, 0.06),
    *(0.08, 0.1, 0.15, 0.2, 0.25, 0.5, 1, 2.5, 10),
)
_TOKENS = tuple(2**power for power in (0, 2, *range(4, 19), 20))


@dataclass(frozen=True, eq=False)
class Metric:
    name: str
    kind: Literal["counter", "gauge", "histogram"]
    description: str
    labels: tuple[str, ...] = ()
    buckets: tuple[float, ...] = _SECONDS


class Meter(Protocol):
    def record(self, metric: Metric, value: float = 1, **labels: str) -> None:
        """Adds to a counter, sets a gauge or observes in a histogram."""


# The postprocessor's.
FIRST_TOKEN = Metric("stopline_time_to_first_token_seconds", "histogram", "From arrival to the first token.")
TOKEN_TIME = Metric(
    "stopline_time_per_output_token_seconds",
    "histogram",
    "An answer's mean time for a token after its first.",
    buckets=_TOKEN_SECONDS,
)
QUEUE_TIME = Metric("stopline_queue_time_seconds", "histogram", "Wait for a place in the engine's batch.")
PROMPT_TOKENS = Metric("stopline_prompt_tokens", "counter", "Prompt tokens of finished choices.")
CACHED_TOKENS = Metric("stopline_prefix_hit_tokens", "counter", "Prompt tokens found in the prefix cache.")
COMPLETION_TOKENS = Metric("stopline_completion_tokens", "counter", "Answer tokens of finished choices.")
PROMPT_SIZE = Metric(
    "stopline_request_prompt_tokens", "histogram", "A finished choice's prompt.", buckets=_TOKENS
)
ANSWER_SIZE = Metric(
    "stopline_request_completion_tokens", "histogram", "A finished choice's answer.", buckets=_TOKENS
)
FINISHES = Metric(
    "stopline_finishes",
    "counter",
    "Choices by finish reason; requests that were cancelled or failed.",
    ("reason",),
)
RESUMES = Metric("stopline_resumed_requests", "counter", "Requests moved to another engine group.")
HAND_OVERS = Metric("stopline_handed_over_requests", "counter", "Requests taken over from a leaving group.")
FETCHED_TOKENS = Metric("stopline_fetched_tokens", "counter", "Prompt tokens fetched from another group.")

# The engine replica's.
BETWEEN_TOKENS = Metric(
    "stopline_time_between_tokens_seconds",
    "histogram",
    "Between engine steps, while answers are running.",
    buckets=_TOKEN_SECONDS,
)
PAST_STOP = Metric(
    "stopline_tokens_past_stop",
    "histogram",
    "Tokens that the engine made after a stop criterion had ended an answer.",
    buckets=(0.5, 1, 2, 4, 8, 16, 64),
)
RUNNING = Metric("stopline_running_sequences", "gauge", "Sequences in the engine's batch.")
WAITING = Metric("stopline_waiting_sequences", "gauge", "Sequences queued in the engine.")
KV_USE = Metric("stopline_kv_cache_usage_ratio", "gauge", "Share of KV blocks held by running sequences.")
PREEMPTIONS = Metric("stopline_preemptions", "counter", "Sequences set aside, to be computed again.")
GROUP_FIRST_TOKEN = Metric(
    "stopline_group_first_token_seconds", "histogram", "From a call's arrival at a group to its first token."
)
GROUP_PROMPT_TOKENS = Metric("stopline_group_prompt_tokens", "counter", "Prompt tokens that a group began.")
GROUP_CACHED_TOKENS = Metric(
    "stopline_group_hit_tokens", "counter", "Those of them found in its prefix cache."
)
GROUP_RESTARTS = Metric(
    "stopline_group_restarts", "counter", "Engine groups started in place of a failed one."
)

# The engine replica's, if it embeds or reranks.
POOLED_INPUTS = Metric("stopline_pooled_inputs", "counter", "Texts embedded and documents scored.")
POOLING_TIME = Metric(
    "stopline_pooling_time_seconds", "histogram", "A request's time in the engine, to embed or rerank."
)
POOLING_BATCH = Metric(
    "stopline_pooling_batch_inputs",
    "histogram",
    "Inputs in one forward pass of an embedder or a reranker.",
    buckets=(1, 2, 4, 8, 16, 32, 64, 128),
)

# The ingress's.
REQUEST_TIME = Metric("stopline_request_duration_seconds", "histogram", "From arrival to an answer's end.")
OPEN_REQUESTS = Metric("stopline_open_requests", "gauge", "Requests that were let in and have not ended.")
RESPONSES = Metric("stopline_responses", "counter", "Replies by route and HTTP status.", ("route", "status"))

# The ingress's, by the name of the API key.
TENANT_REQUESTS = Metric("stopline_tenant_requests", "counter", "Requests that were let in.", ("tenant",))
TENANT_REFUSALS = Metric("stopline_tenant_refusals", "counter", "Requests over a key's limit.", ("tenant",))
TENANT_TOKENS = Metric("stopline_tenant_tokens", "counter", "Prompt and answer tokens.", ("tenant", "kind"))
BAD_KEYS_FILE = Metric("stopline_keys_file_invalid", "gauge", "1 while the keys file is wrong or missing.")
