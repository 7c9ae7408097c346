"""What can go wrong.

StartupError         the server cannot start; one line that says what to do
ServingError         one request failed; crosses processes as a `Failure` value
  RequestError       ... and the request is at fault
  ReplicaLostError   ... because the replica that it called died
  NoReplicaError     ... because a stage has no replica, and waiting has not helped
"""

from stopline.deployments.messages import Failure, FailureKind

CONTEXT_OVERFLOW = "context_length_exceeded"  # the code on which agents shorten their history


class StartupError(Exception):
    """A setting, the model or the machine rules out serving."""


class ServingError(Exception):
    def __init__(
        self, kind: FailureKind, message: str, field: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.failure = Failure(kind, message, field, code)

    @staticmethod
    def from_failure(failure: Failure) -> "ServingError":
        if failure.kind == "invalid":
            return RequestError(failure.message, failure.field, failure.code)
        return ServingError(failure.kind, failure.message, failure.field, failure.code)


class RequestError(ServingError):
    def __init__(self, message: str, field: str | None = None, code: str | None = None) -> None:
        super().__init__("invalid", message, field, code)


class ReplicaLostError(ServingError):
    def __init__(self, stage: str) -> None:
        super().__init__("unavailable", f"the {stage} replica died")


class NoReplicaError(ServingError):
    def __init__(self, message: str) -> None:
        super().__init__("unavailable", message)


def one_line(error: BaseException) -> str:
    """Another library's error, short enough to quote in one of ours."""
    return " ".join(str(error).split())[:300] or type(error).__name__
