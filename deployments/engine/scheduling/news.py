"""What a scheduler's steps and cache mean to the routers."""

from stopline.deployments.engine.scheduling.sequence import Sequence
from stopline.deployments.engine.scheduling.work import Work
from stopline.deployments.fleet.prefixes import count_keys, hash_prefixes, make_mask
from stopline.deployments.messages.reports import StepLoad


def count_load(batch: list[Work]) -> StepLoad:
    """Call it before the step's tokens are in their sequences."""
    chunks, num_decoding, context = [], 0, 0
    for work in batch:
        if work.end - work.start == 1 and work.start >= len(work.sequence.request.prompt_ids):
            num_decoding += 1
            context += work.end
        else:  # a prompt, or what a preempted or resumed sequence computes again
            chunks.append((work.start, work.end))
    prefill = StepLoad.of(chunks, ())
    return StepLoad(prefill.prefill_tokens, prefill.attended_pairs, num_decoding, context)


def name_prefixes(sequence: Sequence, start: int, end: int) -> list[int]:
    """The routers' keys of its prefixes that are longer than `start` tokens, and no longer than `end`."""
    if (first := count_keys(start)) == (last := count_keys(end)):
        return []
    request, hashes = sequence.request, sequence.prefix_hashes
    if len(hashes) < last:
        ids = sequence.token_ids
        if request.images:
            ids = request.routing_ids + ids[len(request.prompt_ids) :]
        hash_prefixes(ids, max(end, len(request.prompt_ids)), hashes)
    mask = make_mask(request.cache_seed)
    return [each ^ mask for each in hashes[first:last]]
