"""Where answers start and end. Each check returns a few words on what it saw, or raises."""

import re

from stopline.app.cli.check.client import CHAT, Answer, FailedError, SkippedError, StatusError, expect
from stopline.app.cli.check.sample import Sample

_ABSENT = "\u2603"  # no model writes a snowman here


async def max_tokens(sample: Sample) -> str:
    for count in (1, len(sample.texts) // 2, len(sample.texts) - 1):
        await sample.expect(Answer(sample.texts[count], "length", None, count), max_tokens=count)
    for text in sample.texts:
        expect(sample.text[: len(text)], text, "a shorter answer is the start of a longer")
    return "a shorter answer is the start of a longer"


async def answer_alone(sample: Sample) -> str:
    prompt_ids = await sample.client.tokenize(sample.prompt)
    before = await sample.client.detokenize(prompt_ids, skip_special_tokens=True)
    after = await sample.client.detokenize(prompt_ids + sample.token_ids, skip_special_tokens=True)
    expect(sample.text, after[len(before) :].rstrip("\ufffd"), "the text that the tokens add to the prompt")
    await sample.expect(sample.whole(), prompt=prompt_ids)
    return "no prompt, and the leading space kept"


async def echo(sample: Sample) -> str:
    await sample.expect(Answer(sample.prompt + sample.text, "length", None, len(sample.token_ids)), echo=True)
    return "the prompt once, as sent"


async def one_bos(sample: Sample) -> str:
    whole = await sample.client.tokenize(sample.prompt, add_special_tokens=True)
    bare = await sample.client.tokenize(sample.prompt, add_special_tokens=False)
    if whole[:1] == bare[:1]:
        raise SkippedError("the tokenizer adds no BOS")
    bos = await sample.client.detokenize(whole[:1])
    seen = await sample.client.tokenize(bos + sample.prompt)
    expect(seen.count(whole[0]), 1, f"BOS tokens in a prompt that starts with {bos}")
    return bos


async def long_prompt(sample: Sample) -> str:
    if not (limit := sample.max_model_len):
        raise SkippedError("/v1/models gives no max_model_len")
    try:
        await sample.client.ask(sample.body(prompt=sample.token_ids[:1] * (limit + 1), max_tokens=1))
    except StatusError as error:
        sizes = set(re.findall(r"\d+", error.text.replace(",", "")))
        if error.status != 400 or not {str(limit), str(limit + 1)} <= sizes:
            raise FailedError(f"expected a 400 with both sizes, but {error}") from None
        return f"{limit + 1} tokens refused"
    raise FailedError(f"a prompt of {limit + 1} tokens was answered, with room for {limit}")


async def models_own_end(sample: Sample) -> str:
    messages = [{"role": "user", "content": "Say hello, and nothing else."}]
    body = {"messages": messages, "temperature": 0, "max_tokens": 128, "return_token_ids": True}
    try:
        answer = await sample.client.ask(body | {"chat_template_kwargs": {"enable_thinking": False}}, CHAT)
    except StatusError as error:
        raise SkippedError(f"no chat: {error}") if error.status == 400 else error from None
    if answer.finish_reason == "length":
        raise SkippedError("the model was still talking after 128 tokens")
    expect((answer.finish_reason, answer.stop_reason), ("stop", None), "the reasons at the model's own end")
    end = await sample.client.detokenize(answer.token_ids[-1:])
    if (end and end in answer.text) or answer.text[:1].isspace():
        raise FailedError(f"the answer shows its ending token {end!r}, or starts with space: {answer.text!r}")
    count = len(answer.token_ids) + 4
    endless = await sample.client.ask(body | {"ignore_eos": True, "max_tokens": count}, CHAT)
    expect((endless.finish_reason, endless.num_tokens), ("length", count), "with ignore_eos")
    return f"ends at {end}, and not with ignore_eos"


def _first_match(sample: Sample, stops: list[str], is_kept: bool = False) -> Answer:
    """The stop that is complete first, and of those the longest."""
    end, start, stop = min(
        (sample.text.index(each) + len(each), sample.text.index(each), each) for each in stops
    )
    return sample.ending_at(end, end if is_kept else start, stop)


async def stop_strings(sample: Sample) -> str:
    boundary, text = sample.boundary(), sample.text
    stops = [text[boundary - 2 : boundary + 2], text[boundary + 1], text[boundary - 2 : boundary], text[-3:]]
    for stop in stops:
        await sample.expect(_first_match(sample, [stop]), stop=stop)
    await sample.expect(_first_match(sample, stops[:1], True), stop=stops[0], include_stop_str_in_output=True)
    return f"across and inside tokens: {stops}"


async def first_stop_wins(sample: Sample) -> str:
    boundary, text = sample.boundary(), sample.text
    stops = [text[: boundary + 2], text[boundary : boundary + 1], text[boundary - 2 : boundary + 1]]
    await sample.expect(expected := _first_match(sample, stops), stop=stops)
    return f"{expected.stop_reason!r} of {stops}"


async def no_false_stop(sample: Sample) -> str:
    stops = [sample.text[-3:] + _ABSENT, sample.prompt[-3:] + sample.text[:2], sample.text.swapcase()]
    await sample.expect(sample.whole(), stop=[stop for stop in stops if stop not in sample.text])
    return "none begun in the prompt, in another case, or left unfinished"


async def stop_regex(sample: Sample) -> str:
    size = sample.boundary() + 1
    pattern = f"(?s).{{{size}}}"
    await sample.expect(
        sample.ending_at(size, size, pattern), stop_regex=pattern, include_stop_str_in_output=True
    )
    return pattern


async def stop_token_ids(sample: Sample) -> str:
    token_id = sample.token_ids[len(sample.token_ids) // 2]
    count = sample.token_ids.index(token_id)
    await sample.expect(Answer(sample.texts[count], "stop", token_id, count + 1), stop_token_ids=[token_id])
    return f"ends at {token_id}, which adds no text"


async def min_tokens(sample: Sample) -> str:
    fields = {"stop_token_ids": sample.token_ids[:1], "min_tokens": 3}
    answer = await sample.client.ask(sample.body(**fields))
    if len(answer.token_ids) < 4 or sample.token_ids[0] in answer.token_ids[:3]:
        raise FailedError(f"with {fields} the tokens are {answer.token_ids}")
    return "an ending id waits for it"
