"""Where an answer ends, worked out from its whole text as plainly as possible, however slowly."""

import codecs
import json
import re
from typing import NamedTuple


class Expected(NamedTuple):
    text: str
    reasoning: str
    finish_reason: str
    stop_reason: object
    num_tokens: int


class Found(NamedTuple):
    """Sorts with the winner first."""

    token: int  # counted from 1
    end: int
    start: int
    finish_reason: str
    stop_reason: object


def match_widths(symbols, string):
    """How many characters a match that ends on the last symbol can cover. A tuple is a hidden token."""
    if not string:
        return [0]
    if not symbols:
        return []
    *before, last = symbols
    spelling, width = (last[0], 0) if isinstance(last, tuple) else (last, 1)
    if not string.endswith(spelling):
        return []
    rest, widths = string.removesuffix(spelling), []
    while True:
        widths += [width + each for each in match_widths(before, rest)]
        if not (before and isinstance(before.pop(), tuple)):
            return widths


def pattern_start(text, end, pattern):
    compiled = re.compile(pattern)
    return next((start for start in range(end) if compiled.fullmatch(text, start, end)), None)


def first_json_end(text):
    """For text in which no complete value lies inside an unfinished one."""
    for start in (found.start() for found in re.finditer(r"[\[{]", text)):
        try:
            return json.JSONDecoder().raw_decode(text, start)[1]
        except ValueError:
            continue
    return None


def repeats_at_end(token_ids, repeats):
    sizes = range(1, len(token_ids) // repeats + 1)
    return any(token_ids[-size * repeats :] == token_ids[-size:] * repeats for size in sizes)


def split_opening(text, prompt):
    """Where the reasoning starts and ends, where its closing tag ends, and where the answer starts."""
    thinks_from = thinks_to = start = 0
    opened = re.match(r"\s*<think>", text)
    if prompt.reasoning and (prompt.reasoning.is_open or opened):
        thinks_from = 0 if prompt.reasoning.is_open else opened.end()
        thinks_to = (text + "</think>").index("</think>", thinks_from)
        start = thinks_to + len("</think>")
    if prompt.strips_leading_space and start <= len(text):
        return thinks_from, thinks_to, start, len(text) - len(text[start:].lstrip())
    return thinks_from, thinks_to, start, start


def expect(vocabulary, job, token_ids):
    prompt, stops = job.prompts[0], job.stops
    token_ids = token_ids[: prompt.max_tokens]
    ending_ids = (*job.eos_token_ids, *stops.token_ids)
    last = next((at for at, each in enumerate(token_ids) if each in ending_ids), None)
    body = token_ids[:last]
    hidden_ids = vocabulary.special_ids if job.skip_special_tokens else ()
    data = [b"" if each in hidden_ids else vocabulary.piece(each) for each in body]
    decoder = codecs.getincrementaldecoder("utf-8")
    texts = [decoder("replace").decode(b"".join(data[:count])) for count in range(len(body) + 1)]
    thinks_from, thinks_to, thinking_ends, start = split_opening(texts[-1], prompt)
    text = texts[-1][start:]

    found, symbols = [], []

    def match_strings(token, end, strings):
        matches = [(len(each), width, each) for each in strings for width in match_widths(symbols, each)]
        if matches:
            _, width, string = max(matches)
            found.append(Found(token, end, end - width, "stop", string))

    for token, token_id in enumerate(body, 1):
        begins, ends = (max(0, len(each) - start) for each in texts[token - 1 : token + 1])
        if token_id in hidden_ids and len(texts[token]) >= thinking_ends:
            symbols.append((vocabulary.piece(token_id).decode(),))
            match_strings(token, ends, stops.strings)
        if any(tuple(body[:token][-len(each) :]) == each for each in stops.token_sequences):
            found.append(Found(token, ends, ends, "stop", token_id))
        for end in range(begins + 1, ends + 1):
            symbols.append(text[end - 1])
            match_strings(token, end, stops.strings)
            for pattern in stops.patterns:
                if (at := pattern_start(text, end, pattern)) is not None:
                    found.append(Found(token, end, at, "stop", pattern))
            if {"type": "json"} in stops.criteria and first_json_end(text[:end]) == end:
                found.append(Found(token, end, end, "stop", "json"))
        if any(
            "repeats" in each and repeats_at_end(body[:token], each["repeats"]) for each in stops.criteria
        ):
            found.append(Found(token, ends, ends, "length", "repetition"))

    found = [each for each in found if each.token > job.sampling.min_tokens]
    if last is not None:
        token_id = token_ids[last]
        if token_id in vocabulary.special_ids and len(texts[-1]) >= thinking_ends:
            spelling = vocabulary.piece(token_id).decode()
            symbols.append((spelling,))
            match_strings(last + 1, len(text), set(stops.strings) - {spelling})
        reason = None if token_id in job.eos_token_ids else token_id
        found.append(Found(last + 1, len(text), len(text), "stop", reason))
    found.append(Found(len(token_ids), len(text), len(text), "length", None))

    first = min(found, key=lambda each: (*each[:3], each.finish_reason != "stop"))
    counted = texts[min(first.token, len(body))]
    reasoning = counted[thinks_from : thinks_to if len(counted) >= thinking_ends else None].strip()
    kept = text[: first.end if stops.include_match else first.start]
    return Expected(kept, reasoning, first.finish_reason, first.stop_reason, first.token)
