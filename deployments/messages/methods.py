"""The calls that stages make on each other over the `channel`, with the types that each carries."""

from types import ModuleType
from typing import Any

import msgspec

from stopline.deployments.messages.answer import Delta, Progress, Token
from stopline.deployments.messages.control import DesiredState, Trial, Weights
from stopline.deployments.messages.engine import EngineCall, Feedback, Output, Warmth
from stopline.deployments.messages.job import Job
from stopline.deployments.messages.reports import GroupReport
from stopline.deployments.messages.request import Prompt, Request


class Codec:
    def __init__(self, kind: Any, encoding: ModuleType = msgspec.msgpack) -> None:
        self.encode = encoding.Encoder().encode
        self.decode = encoding.Decoder(kind).decode


def _json(kind: Any) -> Codec:
    """For what holds users' own JSON, such as a schema: msgpack has no integers beyond 64 bits."""
    return Codec(kind, msgspec.json)


_NOTHING = Codec(None)


class Method:
    """The server sends any number of `row`s and then the `result`. The caller may send `feedback` meanwhile.

    A `is_subscription` call never ends by itself. It counts as no load, and a replica that is leaving does
    not wait for it.
    """

    def __init__(
        self,
        name: str,
        argument: Codec = _NOTHING,
        result: Codec = _NOTHING,
        *,
        row: Codec = _NOTHING,
        feedback: Codec = _NOTHING,
        is_subscription: bool = False,
    ) -> None:
        self.name = name
        self.argument, self.result, self.row, self.feedback = argument, result, row, feedback
        self.is_subscription = is_subscription


# The preprocessor's.
PREPARE = Method("prepare", _json(Request), _json(Job))
TOKENIZE = Method("tokenize", _json(Prompt), Codec(list[Token]))
DETOKENIZE = Method("detokenize", Codec(tuple[list[int], bool]), Codec(str))

# The postprocessor's. It is given what the client already has. An integer row counts the tokens made.
ANSWER = Method("answer", _json(tuple[Job, dict[int, Progress]]), row=Codec(Delta | int))

# An engine's.
GENERATE = Method("generate", Codec(EngineCall), row=Codec(Output), feedback=Codec(Feedback))
FOLLOW_REPORTS = Method("follow_reports", Codec(int), row=Codec(GroupReport), is_subscription=True)
FOLLOW_TERMS = Method("follow_terms", row=Codec(bytes | None), is_subscription=True)  # of its `Loan`s
GET_WARMTH = Method("get_warmth", result=Codec(Warmth))
GET_MAX_SEQ_LEN = Method("get_max_seq_len", result=Codec(int | None))
RESET_PREFIX_CACHE = Method("reset_prefix_cache", Codec(bytes))  # the new salt
INSPECT_WEIGHTS = Method("inspect_weights", Codec(tuple[str, str | None]), Codec(Weights))  # path, version
TRY_WEIGHTS = Method("try_weights", Codec(Trial), is_subscription=True)
APPLY_STATE = Method("apply_state", Codec(DesiredState))
