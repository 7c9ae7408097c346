"""Decides how a request's format and tools are held to: by a grammar, and by checks for what it misses."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from stopline.deployments.messages import ChatPrompt, Checks, OutputFormat
from stopline.deployments.messages.dialect import Dialect
from stopline.deployments.messages.errors import RequestError
from stopline.deployments.messages.notices import warn
from stopline.deployments.preprocess.calls.pairs import find_unenforced
from stopline.deployments.preprocess.grammar.trial import count_fitting_bytes
from stopline.deployments.preprocess.grammar.writer import GrammarWriter, run_trial
from stopline.deployments.preprocess.schemas.loosen import PLAIN, Loosened, loosen_each
from stopline.deployments.preprocess.schemas.tidy import Note, Tidy

_MAX_LISTED_NOTES = 6


class Enforcement(NamedTuple):
    """Of a request's output format."""

    output_format: OutputFormat | None = None  # as far as the grammar goes
    grammar: str | None = None
    checks: Checks | None = None


def enforce_format(
    output_format: OutputFormat | None, grammars: GrammarWriter, tenant: str = ""
) -> Enforcement:
    if output_format is None:
        return Enforcement()
    if output_format.kind != "json_schema" or not isinstance(output_format.value, dict):
        return Enforcement(output_format, grammars.for_format(output_format, tenant))
    (split,) = _split(json.dumps([output_format.value]), "response_format", tenant)
    if problem := f"it has the invalid {_list(split.faults)}" if split.faults else split.problem:
        raise RequestError(f"response_format cannot be enforced: {problem}", "response_format")
    if split.notes:
        warn(f"response_format: not enforced while generating, but checked at the end: {_list(split.notes)}")
    loose = OutputFormat("json_schema", split.loose)
    checks = Checks(answer=split.whole) if split.notes else None
    return Enforcement(loose, grammars.for_format(loose, tenant), checks)


def constrained_tools(chat: ChatPrompt, answer: Enforcement, dialect: Dialect) -> set[str]:
    """Those whose arguments a grammar holds to their schemas."""
    if chat.forced_tool is not None:
        return {chat.forced_tool}
    takes_all = chat.tool_choice == "required" or answer.grammar or dialect.syntax_source == "ours"
    functions = (tool["function"] for tool in chat.tools)
    return {each["name"] for each in functions if takes_all or each.get("strict")}


def enforce_tools(
    chat: ChatPrompt, names: set[str], answer: Enforcement, dialect: Dialect, tenant: str = ""
) -> tuple[ChatPrompt, Checks | None]:
    """The chat with the schemas that the grammar gets, and the checks of both its calls and its answer.

    One tool's faulty schema does not fail a turn in which others may be called.
    """
    functions = {tool["function"]["name"]: tool["function"] for tool in chat.tools}
    if chat.tool_choice == "required" and answer.grammar:
        warn("response_format is not used, since tool_choice requires a call")
    chosen = [name for name, each in functions.items() if name in names and each.get("parameters")]
    schemas = [{"type": "object"} | functions[name]["parameters"] for name in chosen]
    pairs, checks = dialect.syntaxes[0].pairs, {}
    for name, split in zip(chosen, _split(json.dumps(schemas), "tools", tenant), strict=True):
        tool, loose, notes = f"the tool {name[:64]!r}", split.loose, split.notes
        if split.problem and len(names) == 1 and chat.tool_choice == "required":
            raise RequestError(f"{tool} cannot be called: {split.problem}", "tools")
        if split.problem:
            loose, notes = {"type": "object"}, [Note("", f"its schema, since {split.problem[:200]}")]
        if pairs:
            notes = [*notes, *find_unenforced(loose, pairs)]
        if split.faults:
            warn(f"{tool}: invalid, and ignored: {_list(split.faults)}")
        if notes:
            warn(f"{tool}: not enforced while generating, but checked at the end: {_list(notes)}")
        # Where we take a schema apart ourselves, our formats and intersections are only close.
        if notes or (pairs and split.loose is not split.whole):
            checks[name] = split.whole
        functions[name] = functions[name] | {"parameters": loose}
    loosened = replace(chat, tools=[{"type": "function", "function": each} for each in functions.values()])
    return loosened, replace(answer.checks or Checks(), calls=checks) if checks else answer.checks


def begun_format(chat: ChatPrompt, answer: Enforcement, reasoning_close: str) -> str:
    """The part of a prefill, whose reasoning is over, that the output format goes on from."""
    if answer.grammar is None or chat.tool_choice == "required":
        return ""
    _, closed, rest = chat.prefill.partition(reasoning_close) if reasoning_close else ("", "", "")
    if text := rest.lstrip() if closed else chat.prefill:
        _check_prefill(answer.grammar, text)
    return text


def _check_prefill(grammar: str, text: str) -> None:
    size = run_trial("response_format", count_fitting_bytes, grammar, text)
    if rest := text.encode()[size:].decode(errors="replace"):
        message = f"the last message is continued, but does not fit response_format from {rest[:40]!r} on"
        raise RequestError(message, "response_format")


@lru_cache(maxsize=64)
def _split(schemas_json: str, field: str, tenant: str) -> list[Loosened]:
    """Tenants share no entry, since a hit shows in the time taken."""
    tidied = [Tidy(schema) for schema in json.loads(schemas_json)]
    hard = [(each.schema, each.places) for each in tidied if not _is_plain(each)]
    results = iter(msgspec.convert(run_trial(field, loosen_each, hard), list[Loosened]) if hard else ())
    splits = []
    for each in tidied:
        split = Loosened(each.schema, each.schema) if _is_plain(each) else next(results)
        splits.append(split._replace(faults=[*each.faults, *split.faults]))
    return splits


def _is_plain(tidy: Tidy) -> bool:
    """Whether the compiler is sure to take it, so that it need not be tried."""
    return tidy.keywords <= PLAIN and not tidy.has_contradiction


def _list(notes: Sequence[Note]) -> str:
    texts = list(dict.fromkeys(map(str, notes)))
    more = len(texts) - _MAX_LISTED_NOTES
    return ", ".join(texts[:_MAX_LISTED_NOTES]) + (f" and {more} more" if more > 0 else "")
