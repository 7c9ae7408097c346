"""Makes a request ready for an engine."""

from functools import partial

from msgspec.structs import replace

from stopline.deployments.messages import (
    ChatPrompt,
    Job,
    ModelInfo,
    Options,
    PreparedPrompt,
    Prompt,
    PromptImage,
    Reasoning,
    Request,
    Sampling,
    Stops,
    TextPrompt,
    Token,
    TokenPrompt,
    carry,
)
from stopline.deployments.messages.cache_seed import mix_seed
from stopline.deployments.messages.config import Limits, ModelConfig, StopConfig
from stopline.deployments.messages.errors import CONTEXT_OVERFLOW, RequestError
from stopline.deployments.messages.notices import collecting
from stopline.deployments.model.tokenizer.loading import load_tokenizer
from stopline.deployments.model.tokenizer.vocabulary import Vocabulary
from stopline.deployments.preprocess.chat.template import ChatTemplate, Thinking, find_thinking
from stopline.deployments.preprocess.chat.truncation import prepare_truncated
from stopline.deployments.preprocess.grammar.enforcement import (
    Enforcement,
    begun_format,
    constrained_tools,
    enforce_format,
    enforce_tools,
)
from stopline.deployments.preprocess.grammar.writer import GrammarWriter
from stopline.deployments.preprocess.images.prompts import choose_renderer
from stopline.deployments.preprocess.images.rendering import Rendering
from stopline.deployments.preprocess.limits import check_ids, check_request, check_tools, fit_reply
from stopline.deployments.preprocess.text.encoder import PromptEncoder, TooManyTokens
from stopline.deployments.preprocess.text.infill import Infill

# Clients tokenize a text to learn by how much it is too long, so that goes well beyond the context.
_MIN_TOKENIZE_LIMIT = 2**17


class Preparer:
    """Every method is thread-safe and raises `RequestError`."""

    def __init__(self, model: ModelConfig, info: ModelInfo, stops: StopConfig, limits: Limits) -> None:
        tokenizer = load_tokenizer(model)
        self._info = info
        self._default_stops = stops
        self._limits = limits
        self._vocabulary = Vocabulary.from_tokenizer(tokenizer)
        self._encoder = PromptEncoder(tokenizer, self._vocabulary)
        self._infill = Infill(tokenizer.get_added_vocab())
        self._template = ChatTemplate(tokenizer, info.dialect)
        self._renderer = choose_renderer(model, info, limits, self._template, tokenizer)
        self._grammars = GrammarWriter(self._vocabulary, info.dialect, tokenizer.get_added_vocab())
        self._closing_ids = self._spell(info.dialect.markers.reasoning_close)
        self._tokenize_limit = max(_MIN_TOKENIZE_LIMIT, 2 * info.max_seq_len)

    def prepare(self, request: Request) -> Job:
        with collecting() as warnings:
            job = self._prepare(request)
        return replace(job, warnings=tuple(warnings))

    def _prepare(self, request: Request) -> Job:
        check_request(request, self._limits, self._info.vocab_size)
        answer = enforce_format(request.output_format, self._grammars, request.tenant)
        prompts = [
            self._prepare_history(request, prompt, answer)
            if isinstance(prompt, ChatPrompt)
            else self._prepare_plain(request, prompt, answer)
            for prompt in request.prompts
        ]
        sampling = self._add_word_bias(self._add_model_defaults(request), request.word_bias)
        return Job(
            model_identity=self._info.identity,
            eos_token_ids=() if request.stops.ignore_eos else self._eos_ids(request.prompts[0]),
            prompts=[_seed_cache(prompt, request) for prompt in fit_reply(request, prompts, self._limits)],
            **carry(Options, request, sampling=sampling, stops=self._add_default_stops(request.stops)),
        )

    def tokenize(self, prompt: Prompt) -> list[Token]:
        try:
            if isinstance(prompt, ChatPrompt):
                rendered = self._render(prompt, "", self._tokenize_limit)
                ids, _ = rendered.place(self._encode(TextPrompt(rendered.text), self._tokenize_limit))
            else:
                ids = self._encode(prompt, self._tokenize_limit)
        except TooManyTokens as error:
            raise self._too_long_to_convert(error.size, "prompt") from None
        return [Token(i, self._vocabulary.piece(i)) for i in ids]

    def detokenize(self, ids: list[int], skip_special_tokens: bool = True) -> str:
        if len(ids) > self._tokenize_limit:
            raise self._too_long_to_convert(f"{len(ids)} tokens", "tokens")
        check_ids("tokens", ids, self._info.vocab_size)
        return self._vocabulary.decode(ids, skip_special_tokens)

    def _spell(self, marker: str) -> tuple[int, ...]:
        """The model's own token if it has one, which encoding the text need not give."""
        pieces, tag = self._vocabulary.pieces[: self._info.vocab_size], marker.encode()
        return (pieces.index(tag),) if tag in pieces else tuple(self._encoder.encode(marker))

    def _prepare_plain(
        self, request: Request, prompt: TextPrompt | TokenPrompt, answer: Enforcement
    ) -> PreparedPrompt:
        if isinstance(prompt, TextPrompt) and prompt.suffix:
            prompt = TextPrompt(self._infill.lay_out(prompt.text, prompt.suffix), prompt.add_special_tokens)
        ids, max_tokens = self._fit(prompt, request, "prompt")
        echo = ""
        if request.echo and isinstance(prompt, TextPrompt) and len(ids) != self._num_kept(request):
            echo = prompt.text
        elif request.echo:
            echo = self._vocabulary.decode(ids, request.skip_special_tokens)
        return PreparedPrompt(
            token_ids=ids, max_tokens=max_tokens, echo=echo, grammar=answer.grammar, checks=answer.checks
        )

    def _prepare_history(self, request: Request, prompt: ChatPrompt, answer: Enforcement) -> PreparedPrompt:
        prepare = partial(self._prepare_chat, request, answer=answer)
        if request.truncate_history:
            return prepare_truncated(prompt, prepare, request.max_tokens, self._context(request))
        return prepare(prompt)

    def _prepare_chat(self, request: Request, prompt: ChatPrompt, answer: Enforcement) -> PreparedPrompt:
        limit = self._context(request) - 1 if request.truncate_prompt_tokens is None else None
        try:
            rendered = self._render(prompt, request.tenant, limit)
        except TooManyTokens as error:
            raise _overflow(error, self._context(request), "messages") from None
        ids, max_tokens = self._fit(TextPrompt(rendered.text), request, "messages")
        images: tuple[PromptImage, ...] = ()
        if rendered.sources:
            ids, images = rendered.place(ids)
            _, max_tokens = self._fit(
                TokenPrompt(ids), replace(request, truncate_prompt_tokens=None), "messages"
            )
        grammar, checks, dialect = answer.grammar, answer.checks, self._info.dialect
        if calls := self._template.calls(prompt):
            names = constrained_tools(prompt, answer, dialect)
            loosened, checks = enforce_tools(prompt, names, answer, dialect, request.tenant)
            grammar = self._grammars.for_tools(loosened, names, answer.output_format, request.tenant)
        thinking = find_thinking(prompt, rendered.text, dialect.markers)
        begun = begun_format(prompt, answer, dialect.markers.reasoning_close) if thinking == "past" else ""
        return PreparedPrompt(
            token_ids=ids,
            max_tokens=max_tokens,
            images=images,
            echo=prompt.prefill if request.echo else "",
            strips_leading_space=not prompt.continue_final_message,
            reasoning=self._reasoning(request, prompt, thinking, may_call=calls is not None),
            calls=calls,
            grammar=grammar,
            grammar_prefix=begun,
            checks=checks,
        )

    def _reasoning(
        self, request: Request, prompt: ChatPrompt, thinking: Thinking, may_call: bool
    ) -> Reasoning | None:
        """None if no marker can follow the prompt."""
        markers, call_tokens = self._info.dialect.markers, self._info.dialect.call_tokens if may_call else ()
        if thinking == "past" and not (call_tokens or markers.answer_closes):
            return None
        return Reasoning(
            is_open=thinking == "open",
            is_past=thinking == "past",
            markers=markers,
            max_tokens=request.max_reasoning_tokens,
            closing_ids=self._closing_ids,
            call_tokens=call_tokens,
            must_call=prompt.tool_choice == "required",
        )

    def _render(self, prompt: ChatPrompt, tenant: str, limit: int | None) -> Rendering:
        check_tools(prompt, self._limits)
        return self._renderer.render(prompt, tenant, limit)

    def _fit(self, prompt: TextPrompt | TokenPrompt, request: Request, field: str) -> tuple[list[int], int]:
        """The prompt's ids, and how many tokens may follow them."""
        context, max_tokens = self._context(request), request.max_tokens
        if (num_kept := self._num_kept(request)) is not None:
            prompt = self._truncate(prompt, min(num_kept, context))
        try:
            ids = self._encode(prompt, limit=context - 1)
        except TooManyTokens as error:
            raise _overflow(error, context, field) from None
        if not ids:
            raise RequestError(
                "the prompt is empty, and this model needs at least one token to start from", field
            )
        room = context - len(ids)
        return ids, room if max_tokens is None else min(max_tokens, room)

    def _context(self, request: Request) -> int:
        return request.max_seq_len or self._info.max_seq_len

    def _num_kept(self, request: Request) -> int | None:
        if request.truncate_prompt_tokens == -1:
            return max(1, self._context(request) - (request.max_tokens or 1))
        return request.truncate_prompt_tokens

    def _truncate(self, prompt: TextPrompt | TokenPrompt, count: int) -> TokenPrompt:
        if isinstance(prompt, TokenPrompt):
            return TokenPrompt(prompt.token_ids[-count:])
        return TokenPrompt(
            self._encoder.encode_end(prompt.text, add_start=prompt.add_special_tokens, count=count)
        )

    def _eos_ids(self, prompt: Prompt) -> tuple[int, ...]:
        if isinstance(prompt, TextPrompt) and prompt.suffix:
            ids = self._infill.ending_ids.union(self._info.eos_token_ids)
            return tuple(sorted(each for each in ids if each < self._info.vocab_size))
        return self._info.eos_token_ids

    def _encode(self, prompt: TextPrompt | TokenPrompt, limit: int) -> list[int]:
        if isinstance(prompt, TextPrompt):
            ids = self._encoder.encode_prompt(prompt.text, add_start=prompt.add_special_tokens, limit=limit)
        elif len(ids := prompt.token_ids) > limit:
            raise TooManyTokens(f"{len(ids)} tokens")
        # Text too: a tokenizer may have added tokens that the model has no embedding for.
        check_ids("prompt", ids, self._info.vocab_size)
        return ids

    def _too_long_to_convert(self, size: str, field: str) -> RequestError:
        return RequestError(
            f"the text has {size}; at most {self._tokenize_limit} are converted at once", field
        )

    def _add_model_defaults(self, request: Request) -> Sampling:
        defaults = self._info.sampling_defaults
        return replace(request.sampling, **{k: defaults[k] for k in request.unsent_sampling if k in defaults})

    def _add_word_bias(self, sampling: Sampling, word_bias: dict[str, float]) -> Sampling:
        if not word_bias:
            return sampling
        bias = dict(sampling.logit_bias)
        for word, weight in word_bias.items():
            for token_id in set(self._encoder.encode(word)):
                bias[token_id] = bias.get(token_id, 0.0) + weight
        check_ids("embedding_bias_words", bias, self._info.vocab_size)
        return replace(sampling, logit_bias=bias)

    def _add_default_stops(self, stops: Stops) -> Stops:
        defaults = self._default_stops
        return replace(
            stops,
            strings=_join(stops.strings, defaults.default_stop),
            patterns=_join(stops.patterns, defaults.default_stop_regex),
            criteria=(*stops.criteria, *defaults.default_stop_criteria),
        )


def _overflow(error: TooManyTokens, context: int, field: str) -> RequestError:
    return RequestError(
        f"the prompt has {error.size}, which leaves no room for an answer: "
        f"this model's maximum context length is {context} tokens",  # LiteLLM matches these words
        field,
        CONTEXT_OVERFLOW,
    )


def _join(own: tuple[str, ...], defaults: tuple[str, ...]) -> tuple[str, ...]:
    """Without repeats, and without empty strings, which mean no stop."""
    return tuple(dict.fromkeys(filter(None, (*own, *defaults))))


def _seed_cache(prompt: PreparedPrompt, request: Request) -> PreparedPrompt:
    digest = request.adapter.digest if request.adapter else None
    seed = mix_seed(prompt.cache_seed, tenant=request.tenant, salt=request.cache_salt, adapter=digest)
    return replace(prompt, adapter=request.adapter, cache_seed=seed)
