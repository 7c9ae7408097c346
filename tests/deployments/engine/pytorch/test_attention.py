import pytest
import torch

from stopline.deployments.engine.pytorch.cache import plain
from stopline.deployments.engine.pytorch.cache.plain import TorchCache
from stopline.deployments.engine.pytorch.kernels.attention import AttentionLayer, Scoring
from stopline.deployments.engine.scheduling.batch import Capacity, Chunk

PROMPT = [Chunk([0] * 100, 0, list(range(7)), 1)]
CHOICES = [Chunk([0], 96, [*range(6), 7 + index], 1) for index in range(8)]  # they share the prompt's blocks


def attend_to_steps(window):
    cache = TorchCache(
        [AttentionLayer(2, 2, 4, 4, Scoring(1.0, window, None))],
        Capacity(15),
        torch.float32,
        torch.device("cpu"),
    )
    generator, outputs = torch.Generator().manual_seed(0), []
    for chunks in (PROMPT, CHOICES):
        tensors = torch.randn(3, sum(len(chunk.token_ids) for chunk in chunks), 2, 4, generator=generator)
        outputs.append(cache.begin_step(chunks)(0, *tensors))
    return torch.cat(outputs)


@pytest.mark.parametrize("window", [None, 40])
def test_one_calls_memory_is_bounded_whatever_the_step(monkeypatch, window):
    expected = attend_to_steps(window)
    attend, sizes = plain._attend, []

    def measure(query, keys, values, visible, scoring):
        sizes.append((keys.shape[:2].numel(), visible.numel()))
        return attend(query, keys, values, visible, scoring)

    monkeypatch.setattr(plain, "_attend", measure)
    monkeypatch.setattr(plain, "_CALL_SLOTS", 300)
    monkeypatch.setattr(plain, "_CALL_SCORES", 1500)
    torch.testing.assert_close(attend_to_steps(window), expected)
    assert all(slots <= 300 and scores <= 1500 for slots, scores in sizes)
