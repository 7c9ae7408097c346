"""The messages of embedding and reranking. Both pool an input to a vector; a score is a vector of one.

    ingress -- PoolingRequest --> preprocessor -- PoolingJob --> ingress -- PoolingJob --> engine
    ingress <---------------------------------- Vectors ---------------------------------- engine

Nothing is streamed, so each is an argument or the result of a Serve call.
"""

from typing import Literal

from msgspec import Struct, field

from stopline.deployments.messages import Job, Pooling, QueueKey

PoolingTask = Literal["embed", "rerank"]
Side = Literal["left", "right"]


class PoolingRequest(Struct, frozen=True, kw_only=True):
    queue_key: QueueKey
    inputs: list[str] | list[list[int]]
    query: str | None = None  # for reranking: each input is scored as a document for it
    prompt_name: str | None = None  # one of the checkpoint's prompts
    role: str | None = None  # such as "query": asks for the prompt for that, if there is one
    add_special_tokens: bool = True
    truncate: bool | None = None  # None is as the server's `auto_truncate` says
    truncate_to: int | None = None  # tokens; -1 is the model's limit
    truncation_side: Side | None = None  # None is as the tokenizer's files say
    max_query_tokens: int | None = None
    max_document_tokens: int | None = None
    dimensions: int | None = None
    normalize: bool | None = None  # an embedding to length 1, or a score by a sigmoid
    trace: dict[str, str] = field(default_factory=dict)  # the W3C headers of its span

    @property
    def id(self) -> str:
        return self.queue_key.request_id

    @property
    def task(self) -> PoolingTask:
        return "embed" if self.query is None else "rerank"


class PoolingJob(Struct, frozen=True, kw_only=True):
    queue_key: QueueKey
    model_identity: str
    inputs: list[tuple[list[int], Pooling]]
    warnings: tuple[str, ...] = ()
    trace: dict[str, str] = field(default_factory=dict)

    @property
    def id(self) -> str:
        return self.queue_key.request_id

    @property
    def num_tokens(self) -> int:
        return sum(len(token_ids) for token_ids, _ in self.inputs)


class Vectors(Struct, frozen=True):
    rows: list[bytes]  # little-endian float32, one for each input
    num_tokens: int


def count_prompt_tokens(job: Job | PoolingJob) -> int:
    return job.num_tokens if isinstance(job, PoolingJob) else sum(len(each.token_ids) for each in job.prompts)
