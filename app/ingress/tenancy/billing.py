"""Charges an answer as it is made, whether or not its client ever gets it."""

from stopline.app.ingress.tenancy.tenants import Ledger
from stopline.deployments.messages import Delta


class Bill:
    def __init__(self, ledger: Ledger, tenant: str, model_name: str) -> None:
        self._ledger = ledger
        self._tenant = tenant
        self._model_name = model_name
        self._num_emitted = self.num_charged = 0

    def add(self, delta: Delta) -> None:
        self._num_emitted += len(delta.token_ids)
        self.raise_to(self._num_emitted)

    def raise_to(self, num_tokens: int) -> None:
        """Takes a running total, which may count the same tokens as the deltas."""
        if num_tokens > self.num_charged:
            self._ledger.charge(self._tenant, num_tokens - self.num_charged)
            self.num_charged = num_tokens

    def close(self) -> None:
        self._ledger.count(self._tenant, self._model_name, completion=self.num_charged)
