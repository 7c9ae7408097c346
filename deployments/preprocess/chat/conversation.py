"""Fits a conversation to its template, changing only what the template would refuse or lose."""

from stopline.deployments.messages.dialect import Dialect
from stopline.deployments.model.dialect.learning.probe import with_reasoning
from stopline.deployments.preprocess.chat.history import Message, fit_calls

_FILLER = {"role": "assistant", "content": "OK."}  # where a template insists on a reply that was never given


def fit_conversation(
    messages: list[Message], dialect: Dialect, instructions: str, is_continued: bool
) -> list[Message]:
    """`instructions` join the system turn. The messages themselves are left as they are."""
    takes = dialect.takes
    messages = fit_calls(messages, dialect)
    if "empty_reply" not in takes:
        last = messages[-1] if is_continued else None
        messages = [each for each in messages if each is last or not _is_empty_reply(each)]
    messages = _fit_system(messages, dialect, instructions)
    fitted: list[Message] = []
    for message in messages:
        before = fitted[-1] if fitted else {"role": "system"}
        role, is_in_calls = message["role"], before["role"] == "tool" or "tool_calls" in before
        is_first_call = "tool_calls" in message and all(each["role"] == "system" for each in fitted)
        may_lead = "assistant_first" in takes and ("call_first" in takes or not is_first_call)
        if role == "assistant" and before["role"] == "system" and not may_lead:
            fitted.append({"role": "user", "content": ""})
        elif role == "user" and is_in_calls and "question_after_results" not in takes:
            fitted.append(_FILLER)
        fitted.append(message)
    if "neighbours" not in takes:
        fitted = _merge_neighbours(fitted)
    last_question = max((i for i, each in enumerate(fitted) if each["role"] == "user"), default=-1)
    return [
        _fit_reasoning(each, dialect, i > last_question) if each["role"] == "assistant" else each
        for i, each in enumerate(fitted)
    ]


def _is_empty_reply(message: Message) -> bool:
    return message["role"] == "assistant" and not (message.get("content") or message.get("tool_calls"))


def _fit_system(messages: list[Message], dialect: Dialect, instructions: str) -> list[Message]:
    """A later system turn keeps its place, as the user's words, so that the prompt before it stays cached."""
    takes = dialect.takes
    count = next((i for i, each in enumerate(messages) if each["role"] != "system"), len(messages))
    leading, rest = messages[:count], messages[count:]
    if instructions:
        leading.append({"role": "system", "content": instructions})
    if leading and (instructions or "later_system" not in takes):
        leading = [_merge(leading)]
    if "later_system" not in takes:
        rest = [each | {"role": "user"} if each["role"] == "system" else each for each in rest]

    asks_last = bool(rest) and rest[-1]["role"] == "user"
    needs_question = ("system_without_question" if rest else "system_alone") not in takes
    if not leading or ("system" in takes and (asks_last or not needs_question)):
        return leading + rest
    questions = [i for i, each in enumerate(rest) if each["role"] == "user"]
    if not questions or ("system" not in takes and questions[0] > 0):
        return [leading[0] | {"role": "user"}, *rest]
    # A template that shows the system turn only before a final question has it in the last of them.
    place = questions[-1 if "system" in takes else 0]
    rest[place] = _merge([*leading, rest[place]])
    return rest


def _merge_neighbours(messages: list[Message]) -> list[Message]:
    runs: list[list[Message]] = []
    for message in messages:
        before = runs[-1][-1] if runs else {}
        if message["role"] == before.get("role") != "tool" and "tool_calls" not in before:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [_merge(run) if len(run) > 1 else run[0] for run in runs]


def _merge(messages: list[Message]) -> Message:
    """The last message, with the texts of all."""
    merged = dict(messages[-1])
    for field in ("content", "reasoning_content"):
        if texts := [each[field] for each in messages if each.get(field)]:
            merged[field] = "\n\n".join(texts)
    return merged


def _fit_reasoning(message: Message, dialect: Dialect, is_current: bool) -> Message:
    """Words before a call that have no place of their own pass for reasoning, which later turns may drop."""
    takes, reasoning = dialect.takes, message.get("reasoning_content")
    if "tool_calls" in message and (
        (reasoning and "reasoning_content_and_calls" not in takes)
        or (is_current and "content_and_calls" not in takes)
    ):
        reasoning = "\n\n".join(filter(None, (reasoning, message.get("content"))))
        message = message | {"content": ""} | ({"reasoning_content": reasoning} if reasoning else {})
    if not reasoning:
        return message if "reply_without_reasoning" in takes else message | {"reasoning_content": ""}
    return with_reasoning(message, dialect.reasoning_field, reasoning) if dialect.reasoning_field else message
