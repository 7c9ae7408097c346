"""The CPU time of choosing a group, and of a busy group's reports."""

import time
from collections.abc import Callable

from stopline.deployments.fleet.reporter import Reporter
from stopline.deployments.fleet.routing import Demand, Router
from stopline.deployments.messages import EngineStats, Output, SequenceRequest, Step
from stopline.deployments.messages.config import RoutingConfig
from stopline.deployments.messages.methods import FOLLOW_REPORTS
from stopline.deployments.messages.reports import GroupInfo, StepLoad, Ticket, Timing

STREAMS = 64


def time_us(work: Callable[[], object], count: int = 200) -> float:
    started = time.process_time()
    for _ in range(count):
        work()
    return (time.process_time() - started) / count * 1e6


def main() -> None:
    reporter = Reporter(GroupInfo(max_batch_size=256, max_batch_tokens=8192, kv_tokens=10**6))
    stream = SequenceRequest(prompt_ids=[1] * 500, max_tokens=9999)
    reporter.accept(Ticket(0, 0, 0, [], token_target_s=0.05), dict.fromkeys(range(STREAMS), stream))
    timing = Timing(StepLoad(0, 0, STREAMS, 500 * STREAMS), 0.01)
    step = Step([Output(number, [1]) for number in range(STREAMS)], EngineStats(), [timing])
    print(f"a group's books, for each token: {time_us(lambda: reporter.on_step(step)) / STREAMS:.2f} us")
    print(f"making a report of {STREAMS} streams: {time_us(reporter.report):.0f} us")
    codec, router = FOLLOW_REPORTS.row, Router(RoutingConfig())
    encoded = codec.encode(reporter.snapshot())
    print(f"taking it in: {time_us(lambda: router.update('0', codec.decode(encoded))):.0f} us")
    for groups, length in ((1, 50), (8, 50), (8, 1000), (8, 100_000)):
        for name in range(groups):
            router.update(str(name), reporter.snapshot())
        request = SequenceRequest(prompt_ids=list(range(length)), max_tokens=100)

        def route(request: SequenceRequest = request) -> None:
            booking = router.route(Demand([request]), 0)
            assert booking
            router.release(booking)

        print(f"routing {length} tokens among {groups} group(s): {time_us(route):.0f} us")


if __name__ == "__main__":
    main()
