"""The capacity scheduler: which requests have the blocks to run. Both policies go in the order of arrival."""

import math


class CapacityScheduler:
    def __init__(self, args, era, num_blocks):
        self.args, self.era, self.num_blocks = args, era, num_blocks
        self.block = args.kv_cache_config.tokens_per_block
        policy = args.scheduler_config.capacity_scheduler_policy
        self.pauses = era.has_second_manager or policy == "MAX_UTILIZATION"
        self.graphs = getattr(args, "cuda_graph_config", None)
        self.num_padding = 0  # held for ever by the request that pads batches
        if era.pads_from_the_start:
            self._pad()

    def count_free(self, requests):
        return self.num_blocks - self.num_padding - sum(map(self._count_held, requests))

    def schedule(self, requests):
        fitting = (self._use_the_most if self.pauses else self._never_evict)(requests)
        if len(fitting) not in (0, 1, 2, 4) and len(fitting) % 8 and self.count_free(requests):
            self._pad()
        return fitting

    def _pad(self):
        self.num_padding = int(bool(self.graphs and self.graphs.enable_padding))

    def _count_held(self, request):
        return math.ceil(len(request.tokens) / self.block) if request.has_blocks else 0

    def _never_evict(self, requests):
        """A request starts only if the blocks to its very end are free, and holds up all behind it."""
        fitting, num_free = [], self.num_blocks - self.num_padding
        for request in requests[: self.args.max_batch_size]:
            num_free -= math.ceil((len(request.prompt) + request.room) / self.block)
            if num_free < 0 and not request.has_blocks:
                break
            fitting.append(request)
        return fitting

    def _use_the_most(self, requests):
        """A request needs only its next step's blocks, and takes them from the latest that has started."""
        fitting, waiting, num_free = [], requests[: self.args.max_batch_size], self.count_free(requests)
        while waiting:
            need = math.ceil((len(waiting[0].tokens) + 1) / self.block) - self._count_held(waiting[0])
            if need <= num_free:
                num_free -= need
                fitting.append(waiting.pop(0))
            elif started := [each for each in waiting if each.has_blocks]:
                del waiting[waiting.index(started[-1]) :]
                num_free += self._count_held(started[-1])
                self._pause(started[-1])
            else:
                break
        return fitting

    def _pause(self, request):
        if self.args.pipeline_parallel_size > 1 and not self.era.has_second_manager:
            raise RuntimeError("No free block found")  # the pipeline's loop never frees a paused request
        request.pause(self.era.max_resumed_length)
