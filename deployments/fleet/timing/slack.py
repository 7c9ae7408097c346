"""How long a group's streams could be held up before their answers miss the target for later tokens.

A long answer makes up for a pause, and a short one cannot. A group counts its streams by their slack, in
buckets that double, so that a router can tell at once how many a prompt would push over the target.
"""

NUM_BUCKETS = 16

_PACE = 2  # a token takes this many decoding steps, since later prompts take their share of the time
_SURE_SHARE = 0.25  # of the mean length: most answers go on for at least that


def count_stream(
    buckets: list[int], target_s: float, step_s: float, num_made: int, spent_s: float, num_sure: float
) -> None:
    """It has made `num_made` tokens, the later ones in `spent_s`. One that will miss anyway is left out."""
    slack = num_made + num_sure - 1 - (spent_s + num_sure * step_s * _PACE) / target_s
    if slack > 0:
        buckets[min(int(slack).bit_length(), NUM_BUCKETS - 1)] += 1


def count_sure_tokens(answer_tokens: float) -> int:
    return int(answer_tokens * _SURE_SHARE)


def predict_token_s(step_s: float) -> float:
    return step_s * _PACE


def count_misses(buckets: list[int], target_s: float, pause_s: float) -> float:
    """How many streams have less slack than `pause_s`."""
    pause = pause_s / target_s
    last = min(int(pause).bit_length(), NUM_BUCKETS - 1)
    start = (1 << last) >> 1
    return sum(buckets[:last]) + buckets[last] * min(1.0, (pause - start) / max(1, start))
