"""The seam between what a job makes of its outputs and the loop that talks to engines."""

from typing import Protocol

from stopline.deployments.messages import Delta, Output, Progress, SequenceRequest


class OutputProcessor(Protocol):
    """Turns one job's engine outputs into its answers. Synchronous; it does no I/O.

    The loop sends `pending()` to an engine, feeds it the outputs, and asks again once those
    sequences have ended or their call has failed. That one rule gives both recovery and beam search.
    """

    has_rounds: bool  # more may be pending after sequences that ended well
    deadline_at: float | None  # Unix time at which to call `expire`

    def pending(self) -> dict[int, SequenceRequest]:
        """What is still needed from an engine, with the ids so far. Empty once every choice has finished."""

    def feed(self, output: Output) -> list[Delta]:
        """Takes an output of a wanted sequence. Raises `ServingError` if the job must fail."""

    def restore(self, index: int, delivered: Progress) -> None:
        """Before any `feed`, takes up a choice where another postprocessor left it."""

    def wants(self, sequence: int) -> bool:
        """False once the sequence has ended, whether the engine knows it or not."""

    def expire(self, is_aborted: bool = False) -> list[Delta]:
        """Ends every open choice with its text so far: at its deadline, or on an operator's order."""
