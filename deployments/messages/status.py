"""What an engine group says of itself for `/admin/status`."""

from msgspec import Struct, field


class GroupStatus(Struct, frozen=True, kw_only=True):
    id: str
    deployment: str
    model: str
    node: str
    started_at: float  # Unix time
    state: str = "starting"  # then "serving", "paused", "asleep", "updating", "draining" or "failed"
    failure: str | None = None  # why it could not start
    role: str = "mixed"  # or "prefill"
    weights: str = ""  # as replies' `system_fingerprint`
    weight_version: str | None = None
    running: int = 0
    waiting: int = 0
    kv_use: float = 0.0
    kv_tokens: int = 0
    hit_rate: float | None = None  # of its latest prompts' tokens
    adapters: list[str] = field(default_factory=list)
    step_model: dict[str, float] | None = None
    max_batch_size: int | None = None
    max_batch_tokens: int | None = None
