"""Refusals that need no stage, and every refusal in the words of the API that was called."""

from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing, contextmanager

from stopline.app.ingress.service import Service
from stopline.deployments.messages import ChatPrompt, Delta, Request, TokenPrompt
from stopline.deployments.messages.errors import CONTEXT_OVERFLOW, RequestError
from stopline.deployments.preprocess.limits import check_request, check_tools

_ANY_ID = 2**31  # the preprocessor holds ids to the vocabulary


# Later stages refuse a request under the names that OpenAI's API has. These other fields feed each of them.
_SOURCES = {
    "prompt": ("text_input", "input_ids"),
    "messages": ("input",),
    "n": ("num_return_sequences", "beam_width"),
    "stop": ("stop_words", "stop_words_list", "stop_sequences"),
    "stop_token_ids": ("end_id",),
    "bad_words": ("bad_words_list",),
    "logit_bias": ("embedding_bias", "embedding_bias_words"),
    "logprobs": ("top_logprobs", "return_log_probs", "return_cumulative_logprob"),
    "response_format": (
        *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"),
        *("text", "output_config", "output_format", "guided_decoding_guide_type", "guided_decoding_guide"),
    ),
}


def check_early(request: Request, service: Service, sent_names: Mapping[str, str]) -> None:
    """Refuses an oversized request in the thread that parsed it, since sending it on holds the loop."""
    context = service.model.max_seq_len
    if request.beams and request.beams.width > 1 and service.settings.engine == "simulated":
        raise RequestError(
            "beam_width is not available here: this server's engine is simulated", "beam_width"
        )
    with _senders_words(sent_names):
        check_request(request, service.settings, _ANY_ID)
        for prompt in request.prompts:
            if isinstance(prompt, ChatPrompt):
                check_tools(prompt, service.settings)
            size = len(prompt.token_ids) if isinstance(prompt, TokenPrompt) else 0
            if size >= context and not request.truncate_prompt_tokens:
                raise RequestError(
                    f"the prompt has {size} tokens, which leaves no room for an answer: "
                    f"this model's maximum context length is {context} tokens",
                    "prompt",
                    CONTEXT_OVERFLOW,
                )


async def in_senders_words(
    deltas: AsyncGenerator[Delta, None], sent_names: Mapping[str, str]
) -> AsyncGenerator[Delta, None]:
    with _senders_words(sent_names):
        async with aclosing(deltas):
            async for delta in deltas:
                yield delta


@contextmanager
def _senders_words(sent_names: Mapping[str, str]) -> Iterator[None]:
    """Makes a refusal name the fields at fault as the client spelled them. `sent_names` is by field."""
    try:
        yield
    except RequestError as error:
        field = error.failure.field or ""
        names = [sent_names[each] for each in (*_SOURCES.get(field, ()), field) if each in sent_names]
        if names in ([], [field]):
            raise
        raise RequestError(f"{' or '.join(names)}: {error}", names[0], error.failure.code) from None
