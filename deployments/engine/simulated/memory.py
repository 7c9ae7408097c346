"""A simulated group's KV cache as other groups see it: blocks of no bytes, which take time to arrive."""

import time

import numpy as np

from stopline.deployments.engine.scheduling.batch import BLOCK_SIZE
from stopline.deployments.engine.transfer.rows import Layout, Rows


class SimulatedMemory:
    def __init__(self, fetch_token_s: float) -> None:
        self.kind = "simulated"
        self.layout: Layout = {0: []}
        self._block_s = fetch_token_s * BLOCK_SIZE

    def read(self, pool: int, blocks: list[int]) -> Rows:
        return np.empty((len(blocks), 0), np.uint8)

    def write(self, pool: int, blocks: list[int], rows: Rows) -> None:
        time.sleep(len(blocks) * self._block_s)
