"""The preparer of an embedder or a reranker."""

from collections.abc import Iterable, Iterator
from typing import Any, cast

from stopline.deployments.messages import (
    Job,
    ModelInfo,
    Options,
    Pooling,
    PoolingParams,
    PreparedPrompt,
    Prompt,
    Request,
    TextPrompt,
    Token,
    TokenPrompt,
    carry,
)
from stopline.deployments.messages.config import Limits, ModelConfig
from stopline.deployments.messages.errors import RequestError
from stopline.deployments.model.pooling.config import read_pooler_config
from stopline.deployments.model.pooling.templates import (
    EncodedInput,
    PlainInputTemplate,
    TextEncoder,
    Truncation,
    choose_input_template,
)
from stopline.deployments.model.tokenizer.loading import load_tokenizer
from stopline.deployments.preprocess.limits import check_ids

_MOST_TO_TOKENIZE = 2**17
_NUM_BYTES = 256  # OpenAI's first ids are single characters, with which any text may begin or end
_PROMPT_NAMES = {
    "query": ("query", "retrieval.query", "search_query"),
    "document": ("document", "passage", "corpus", "retrieval.passage", "search_document"),
    "classification": ("classification",),
    "clustering": ("clustering", "separation"),
    "similarity": ("text-matching", "sts"),
}
_FOREIGN_IDS = (
    "input has token ids without this model's special tokens around them, so they may be another "
    "tokenizer's. Send text (in LangChain, check_embedding_ctx_length=False) or, if the ids are this "
    "model's, add_special_tokens: false"
)


class PoolingPreparer:
    """Thread-safe. Every method raises `RequestError`."""

    def __init__(self, model: ModelConfig, info: ModelInfo, limits: Limits) -> None:
        self._info = info
        self._limits = limits
        self._pooler = read_pooler_config(model)
        self._tokenizer = load_tokenizer(model)
        self._template = choose_input_template(
            self._tokenizer, self._pooler, takes_pairs=info.task == "rerank"
        )
        self._plain = {added: PlainInputTemplate(self._tokenizer, added) for added in (True, False)}
        self._encoder = TextEncoder(self._tokenizer)
        self._auto_truncate = model.auto_truncate
        edges = (each.find_edges() for each in (self._template, self._plain[True]) if info.task == "embed")
        self._edges = [(a, b) for a, b in edges if len(a + b) > 1 or max(a + b, default=0) >= _NUM_BYTES]

    def prepare(self, request: Request) -> Job:
        params = request.pooling
        assert params is not None
        inputs: list[Any] = [
            each.token_ids if isinstance(each, TokenPrompt) else cast(TextPrompt, each).text
            for each in request.prompts
        ]
        has_ids = not isinstance(inputs[0], str)
        is_foreign = has_ids and params.add_special_tokens and not all(map(self._find_edges, inputs))
        try:
            prompts, warnings = self._prepare(inputs, params)
        except RequestError as error:
            if not is_foreign:
                raise
            raise RequestError(f"{error}. Also, {_FOREIGN_IDS}", error.failure.field) from None
        if is_foreign:
            raise RequestError(_FOREIGN_IDS, "input")
        return Job(
            model_identity=self._info.identity, prompts=prompts, warnings=warnings, **carry(Options, request)
        )

    def _prepare(
        self, inputs: list[Any], params: PoolingParams
    ) -> tuple[list[PreparedPrompt], tuple[str, ...]]:
        field, most = "input" if params.query is None else "documents", self._limits.max_input_tokens
        truncation = self._choose_truncation(params)
        may_truncate = self._auto_truncate if params.truncate is None else params.truncate
        encoded, num_unpooled = self._encode(inputs, params, truncation)
        prompts, total = [], 0
        warnings: tuple[str, ...] = ()
        for index, (token_ids, type_ids, length, is_counted) in enumerate(encoded):
            place = f"{field}[{index}]"
            if not token_ids:
                raise RequestError(f"{place} has no tokens", place)
            if length > truncation.limit and not (may_truncate or params.truncate_to):
                subject = f"{place} has" if params.query is None else f"the query and {place} come to"
                size = length if is_counted else f"more than {truncation.limit}"
                problem = f"{subject} {size} tokens, but the model takes {truncation.limit}"
                if params.truncate is False or not params.max_document_tokens:
                    remedy = "shorten it, send truncate: true, or start the server with auto_truncate"
                    raise RequestError(f"{problem}: {remedy}", place)
                warnings = warnings or (f"{problem}: documents are cut further than max_tokens_per_doc",)
            if (total := total + len(token_ids)) > most:
                raise RequestError(f"{field} has over {most} tokens, the server's max_input_tokens", field)
            pooling = Pooling(type_ids, num_unpooled, params.dimensions, params.normalize)
            prompts.append(PreparedPrompt(token_ids=token_ids, max_tokens=0, pooling=pooling))
        return prompts, warnings

    def tokenize(self, prompt: Prompt) -> list[Token]:
        """A WordPiece token has no bytes of its own, so each is spelled as the vocabulary has it."""
        if not isinstance(prompt, TextPrompt):
            raise RequestError("this model takes plain text: send prompt, not messages", "messages")
        truncation = Truncation(_MOST_TO_TOKENIZE)
        (encoded,) = self._plain[prompt.add_special_tokens].encode([prompt.text], None, "", truncation)
        if encoded.length > _MOST_TO_TOKENIZE:
            raise RequestError(f"prompt has more than {_MOST_TO_TOKENIZE} tokens", "prompt")
        names = self._tokenizer.convert_ids_to_tokens(encoded.token_ids)
        return [Token(i, name.encode()) for i, name in zip(encoded.token_ids, names, strict=True)]

    def detokenize(self, token_ids: list[int], skip_special_tokens: bool) -> str:
        if len(token_ids) > _MOST_TO_TOKENIZE:
            raise RequestError(f"tokens has more than {_MOST_TO_TOKENIZE} ids", "tokens")
        check_ids("tokens", token_ids, self._info.vocab_size)
        return self._tokenizer.decode(token_ids, skip_special_tokens=skip_special_tokens)

    def _choose_truncation(self, params: PoolingParams) -> Truncation:
        most, asked = self._info.max_seq_len, params.truncate_to
        if asked is not None and asked > most:
            message = f"truncate_prompt_tokens is {asked}, but the model takes {most}"
            raise RequestError(message, "truncate_prompt_tokens")
        side = params.truncation_side or self._tokenizer.truncation_side
        return Truncation(most if asked is None or asked < 0 else asked, keeps_end=side == "left")

    def _encode(
        self, inputs: list[Any], params: PoolingParams, truncation: Truncation
    ) -> tuple[Iterable[EncodedInput], int]:
        """The inputs, and how many of each one's first tokens stay out of the pool."""
        prompt = self._choose_prompt(params)
        if not isinstance(inputs[0], str):
            if params.prompt_name is not None or (params.role and prompt):
                name = "input_type" if params.prompt_name is None else "prompt_name"
                raise RequestError(f"token ids are used as given, so they take no {name}", name)
            return self._take_ids(inputs, truncation), 0
        template = self._template if params.add_special_tokens else self._plain[False]
        num_unpooled = template.count_prompt(prompt) if prompt and not self._pooler.pools_prompt else 0
        texts = [self._shorten(text, params.max_document_tokens, truncation) for text in inputs]
        query = params.query and self._shorten(params.query, params.max_query_tokens, truncation)
        return template.encode(texts, query, prompt, truncation, params.role), num_unpooled

    def _shorten(self, text: str, most: int | None, truncation: Truncation) -> str:
        if not most or most > truncation.limit:
            return text
        return self._encoder.shorten(text, truncation.to(most))

    def _take_ids(self, inputs: list[list[int]], truncation: Truncation) -> Iterator[EncodedInput]:
        for index, token_ids in enumerate(inputs):
            kept = token_ids
            if len(token_ids) > truncation.limit:
                opening, ending = self._find_edges(token_ids) or ([], [])
                inner = token_ids[len(opening) : len(token_ids) - len(ending)]
                kept = opening + truncation.beside(len(opening) + len(ending)).apply(inner) + ending
            check_ids(f"input[{index}]", kept, self._info.vocab_size)
            yield EncodedInput(kept, [], len(token_ids))

    def _find_edges(self, token_ids: Any) -> tuple[list[int], list[int]] | None:
        """The model's own ids around these, which show that they are of its vocabulary."""
        for opening, ending in self._edges:
            if token_ids[: len(opening)] == opening and token_ids[len(token_ids) - len(ending) :] == ending:
                return opening, ending
        return None

    def _choose_prompt(self, params: PoolingParams) -> str:
        prompts = self._pooler.prompts
        if (name := params.prompt_name) is not None:
            if name not in prompts:
                known = ", ".join(prompts) or "none"
                raise RequestError(f"the model has no prompt {name[:64]!r}; it has {known}", "prompt_name")
            return prompts[name]
        if params.role is None:
            return self._pooler.default_prompt
        by_name = {name.lower(): text for name, text in prompts.items()}
        return next(filter(None, map(by_name.get, _PROMPT_NAMES[params.role])), "")
