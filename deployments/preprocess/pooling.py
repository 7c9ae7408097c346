"""The preparer of an embedder or a reranker."""

from collections.abc import Iterable, Iterator
from typing import Any

from stopline.deployments.messages import ModelInfo, Pooling, Prompt, TextPrompt, Token
from stopline.deployments.messages.config import Limits, ModelConfig
from stopline.deployments.messages.errors import RequestError
from stopline.deployments.messages.pooling import PoolingJob, PoolingRequest
from stopline.deployments.model.pooling.config import read_recipe
from stopline.deployments.model.pooling.templates import (
    Framed,
    PlainInputTemplate,
    Truncation,
    Words,
    make_framing,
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
        self._recipe = read_recipe(model)
        self._tokenizer = load_tokenizer(model)
        self._framing = make_framing(self._tokenizer, self._recipe, takes_pairs=info.task == "rerank")
        self._plain = {added: PlainInputTemplate(self._tokenizer, added) for added in (True, False)}
        self._words = Words(self._tokenizer)
        self._auto_truncate = model.auto_truncate
        edges = (each.find_edges() for each in (self._framing, self._plain[True]) if info.task == "embed")
        self._edges = [(a, b) for a, b in edges if len(a + b) > 1 or max(a + b, default=0) >= _NUM_BYTES]

    def prepare(self, request: PoolingRequest) -> PoolingJob:
        is_foreign = request.add_special_tokens and not isinstance(request.inputs[0], str)
        is_foreign = is_foreign and not all(map(self._find_edges, request.inputs[: self._limits.max_inputs]))
        try:
            job = self._prepare(request)
        except RequestError as error:
            if not is_foreign:
                raise
            raise RequestError(f"{error}. Also, {_FOREIGN_IDS}", error.failure.field) from None
        if is_foreign:
            raise RequestError(_FOREIGN_IDS, "input")
        return job

    def _prepare(self, request: PoolingRequest) -> PoolingJob:
        field, limits = "input" if request.query is None else "documents", self._limits
        if len(request.inputs) > limits.max_inputs:
            count, most = len(request.inputs), limits.max_inputs
            raise RequestError(f"{field} has {count} entries, but the server's max_inputs is {most}", field)
        cut = self._choose_cut(request)
        may_cut = self._auto_truncate if request.truncate is None else request.truncate
        framed, num_unpooled = self._frame(request, cut)
        inputs, total, warning = [], 0, None
        for index, (token_ids, type_ids, length, is_counted) in enumerate(framed):
            place = f"{field}[{index}]"
            if not token_ids:
                raise RequestError(f"{place} has no tokens", place)
            if length > cut.limit and not (may_cut or request.truncate_to):
                subject = f"{place} has" if request.query is None else f"the query and {place} come to"
                size = length if is_counted else f"more than {cut.limit}"
                problem = f"{subject} {size} tokens, but the model takes {cut.limit}"
                if request.truncate is False or not request.max_document_tokens:
                    remedy = "shorten it, send truncate: true, or start the server with auto_truncate"
                    raise RequestError(f"{problem}: {remedy}", place)
                warning = warning or f"{problem}: documents are cut further than max_tokens_per_doc"
            if (total := total + len(token_ids)) > limits.max_input_tokens:
                most = limits.max_input_tokens
                raise RequestError(f"{field} has over {most} tokens, the server's max_input_tokens", field)
            inputs.append((token_ids, Pooling(type_ids, num_unpooled, request.dimensions, request.normalize)))
        return PoolingJob(
            queue_key=request.queue_key,
            model_identity=self._info.identity,
            inputs=inputs,
            warnings=(warning,) if warning else (),
            trace=request.trace,
        )

    def tokenize(self, prompt: Prompt) -> list[Token]:
        """A WordPiece token has no bytes of its own, so each is spelled as the vocabulary has it."""
        if not isinstance(prompt, TextPrompt):
            raise RequestError("this model takes plain text: send prompt, not messages", "messages")
        cut = Truncation(_MOST_TO_TOKENIZE)
        (framed,) = self._plain[prompt.add_special_tokens].frame([prompt.text], None, "", cut)
        if framed.length > _MOST_TO_TOKENIZE:
            raise RequestError(f"prompt has more than {_MOST_TO_TOKENIZE} tokens", "prompt")
        names = self._tokenizer.convert_ids_to_tokens(framed.token_ids)
        return [Token(i, name.encode()) for i, name in zip(framed.token_ids, names, strict=True)]

    def detokenize(self, token_ids: list[int], skip_special_tokens: bool) -> str:
        if len(token_ids) > _MOST_TO_TOKENIZE:
            raise RequestError(f"tokens has more than {_MOST_TO_TOKENIZE} ids", "tokens")
        check_ids("tokens", token_ids, self._info.vocab_size)
        return self._tokenizer.decode(token_ids, skip_special_tokens=skip_special_tokens)

    def _choose_cut(self, request: PoolingRequest) -> Truncation:
        most, asked = self._info.max_seq_len, request.truncate_to
        if asked is not None and asked > most:
            message = f"truncate_prompt_tokens is {asked}, but the model takes {most}"
            raise RequestError(message, "truncate_prompt_tokens")
        side = request.truncation_side or self._tokenizer.truncation_side
        return Truncation(most if asked is None or asked < 0 else asked, keeps_end=side == "left")

    def _frame(self, request: PoolingRequest, cut: Truncation) -> tuple[Iterable[Framed], int]:
        """The inputs, and how many of each one's first tokens stay out of the pool."""
        prompt = self._choose_prompt(request)
        if not isinstance(request.inputs[0], str):
            if request.prompt_name is not None or (request.role and prompt):
                name = "input_type" if request.prompt_name is None else "prompt_name"
                raise RequestError(f"token ids are used as given, so they take no {name}", name)
            return self._take_ids(request.inputs, cut), 0
        framing = self._framing if request.add_special_tokens else self._plain[False]
        num_unpooled = framing.count_prompt(prompt) if prompt and not self._recipe.pools_prompt else 0
        texts = [self._shorten(text, request.max_document_tokens, cut) for text in request.inputs]
        query = request.query and self._shorten(request.query, request.max_query_tokens, cut)
        return framing.frame(texts, query, prompt, cut, request.role), num_unpooled

    def _shorten(self, text: Any, most: int | None, cut: Truncation) -> str:
        return text if not most or most > cut.limit else self._words.shorten(text, cut.to(most))

    def _take_ids(self, inputs: list[list[int]], cut: Truncation) -> Iterator[Framed]:
        for index, token_ids in enumerate(inputs):
            kept = token_ids
            if len(token_ids) > cut.limit:
                opening, ending = self._find_edges(token_ids) or ([], [])
                inner = token_ids[len(opening) : len(token_ids) - len(ending)]
                kept = opening + cut.beside(len(opening) + len(ending)).apply(inner) + ending
            check_ids(f"input[{index}]", kept, self._info.vocab_size)
            yield Framed(kept, [], len(token_ids))

    def _find_edges(self, token_ids: Any) -> tuple[list[int], list[int]] | None:
        """The model's own ids around these, which show that they are of its vocabulary."""
        for opening, ending in self._edges:
            if token_ids[: len(opening)] == opening and token_ids[len(token_ids) - len(ending) :] == ending:
                return opening, ending
        return None

    def _choose_prompt(self, request: PoolingRequest) -> str:
        prompts = self._recipe.prompts
        if (name := request.prompt_name) is not None:
            if name not in prompts:
                known = ", ".join(prompts) or "none"
                raise RequestError(f"the model has no prompt {name[:64]!r}; it has {known}", "prompt_name")
            return prompts[name]
        if request.role is None:
            return self._recipe.default_prompt
        by_name = {name.lower(): text for name, text in prompts.items()}
        return next(filter(None, map(by_name.get, _PROMPT_NAMES[request.role])), "")
