"""Watches one hard request on the babbler through a disturbance."""

import openai

from tests.support.cluster import ADMIN_KEY
from tests.support.processes import GroupProcesses, is_alive

# Seeded draws, penalties, several choices and held-back text: all must carry over, and the context too.
ASKED = {
    "model": "babbler",
    "prompt": "Once upon a time",
    "max_tokens": 500,
    "n": 2,
    "temperature": 0.3,
    "seed": 11,
    "frequency_penalty": 0.01,
    "stop": " tick tock never",
    "extra_body": {"ignore_eos": True},
}


class Witness:
    def __init__(self, cluster, engine_name):
        self._cluster = cluster
        self._engine_name = engine_name
        self._client = openai.OpenAI(
            base_url=f"{cluster.url}/v1", api_key=ADMIN_KEY, max_retries=0, timeout=180
        )
        self.undisturbed = self.stream_through(lambda: None)

    def stream_through(self, disturb):
        texts, reasons = ["", ""], [None, None]
        chunks = self._client.completions.create(**ASKED, stream=True, stream_options={"include_usage": True})
        for number, chunk in enumerate(chunks):
            if number == 2:
                disturb()
            for choice in chunk.choices:
                texts[choice.index] += choice.text
                reasons[choice.index] = choice.finish_reason
        return texts, reasons, chunk.usage.total_tokens

    def see_engine_replaced(self, victim, blow):
        [replica] = self._cluster.replicas(self._engine_name)
        group = GroupProcesses(replica)
        process = replica if victim == "replica" else group.ranks[1]
        assert self.stream_through(lambda: process.send_signal(blow)) == self.undisturbed
        [replacement] = self._cluster.replicas(self._engine_name)
        assert replacement.pid != replica.pid
        assert group.is_gone()
        assert not is_alive(replica)
