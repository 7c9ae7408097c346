"""The cache transceiver. Engines that are threads of one process reach each other; others find no peer."""

import secrets
import time

from ..disaggregated_params import DisaggregatedParams

PEERS = {}  # by `opaque_state`. A test removes one to stand for its death.


class Transceiver:
    def __init__(self, config):
        self.config, self.state = config, secrets.token_bytes(8)
        self._held = {}  # each context request and when it ended, by the id that both engines know
        PEERS[self.state] = self

    @property
    def held(self):
        """Their blocks stay until they are fetched. With no timeout, an unfetched one's stay for ever."""
        self._held = {key: each for key, each in self._held.items() if not self._is_late(each[1])}
        return [request for request, _ in self._held.values()]

    def offer(self, request):
        number = request.disaggregated.disagg_request_id or request.id
        assert number not in self._held, "two transfers with one id corrupt each other"
        self._held[number] = request, time.monotonic()
        return DisaggregatedParams(
            request_type="context_only",
            first_gen_tokens=request.made[:1],
            ctx_request_id=number,
            opaque_state=self.state,
        )

    def receive(self, request):
        """Whether the blocks have come. A peer that does not hold them never answers."""
        params = request.disaggregated
        if (peer := PEERS.get(params.opaque_state)) is None or peer.config.backend != self.config.backend:
            raise ConnectionError("Error in kv cache transfer for generation requests")
        if self._is_late(request.arrived_at):
            raise ConnectionError(f"Request {request.id} timed out")
        if len(request.prompt) > (self.config.max_tokens_in_buffer or len(request.prompt)) or not peer.held:
            return False
        sent, _ = peer._held.pop(params.disagg_request_id or params.ctx_request_id, (None, None))
        # The library checks none of this, and would answer from another prompt.
        assert sent is None or (sent.prompt, sent.salt) == (request.prompt, request.salt)
        return sent is not None

    def _is_late(self, since):
        timeout_ms = self.config.kv_transfer_timeout_ms
        return timeout_ms is not None and time.monotonic() - since > timeout_ms / 1000
