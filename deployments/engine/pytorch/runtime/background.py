"""Threads for torch work beside the steps."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Background(ThreadPoolExecutor):
    """Runs each job in a thread that ends with it.

    A thread that has used OpenMP keeps its team. While there are more such threads than cores, OpenMP stops
    spinning, and each small operator of a step waits for a thread to wake.
    """

    def submit(
        self, job: Callable[Arguments, Result], /, *arguments: Arguments.args, **keywords: Arguments.kwargs
    ) -> Future[Result]:
        def run() -> Result:
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(job, *arguments, **keywords).result()

        return super().submit(run)
