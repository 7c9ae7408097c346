"""The preparer of an embedder or a reranker."""

from collections.abc import Iterable, Iterator

from stopline.deployments.config import Limits, ModelConfig
from stopline.deployments.errors import RequestError
from stopline.deployments.messages import ModelInfo, Pooling, Prompt, TextPrompt, Token
from stopline.deployments.model.framing import Framed, PlainFraming, make_framing
from stopline.deployments.model.recipe import read_recipe
from stopline.deployments.model.tokenizer import load_tokenizer
from stopline.deployments.pooling import PoolingJob, PoolingRequest
from stopline.deployments.preprocess.limits import check_ids

_MOST_TO_TOKENIZE = 2**17
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}


class PoolingPreparer:
    """Thread-safe. Every method raises `RequestError`."""

    def __init__(self, model: ModelConfig, info: ModelInfo, limits: Limits) -> None:
        self._info = info
        self._limits = limits
        self._recipe = read_recipe(model)
        self._tokenizer = load_tokenizer(model)
        self._framing = make_framing(self._tokenizer, self._recipe, takes_pairs=info.task == "rerank")
        self._plain = {added: PlainFraming(self._tokenizer, added) for added in (True, False)}

    def prepare(self, request: PoolingRequest) -> PoolingJob:
        field, limits = "input" if request.query is None else "documents", self._limits
        if len(request.inputs) > limits.max_inputs:
            count, most = len(request.inputs), limits.max_inputs
            raise RequestError(f"{field} has {count} entries, but the server's max_inputs is {most}", field)
        limit = self._choose_limit(request.truncate_to)
        framed, num_unpooled = self._frame(request, limit)
        inputs, total = [], 0
        for index, (token_ids, type_ids, length, is_counted) in enumerate(framed):
            place = f"{field}[{index}]"
            if not token_ids:
                raise RequestError(f"{place} has no tokens", place)
            if length > limit and request.truncate_to is None:
                subject = f"{place} has" if request.query is None else f"the query and {place} come to"
                size = length if is_counted else f"more than {limit}"
                remedy = "shorten it, or send truncate: true"
                raise RequestError(f"{subject} {size} tokens, but the model takes {limit}: {remedy}", place)
            if (total := total + len(token_ids)) > limits.max_input_tokens:
                most = limits.max_input_tokens
                raise RequestError(f"{field} has over {most} tokens, the server's max_input_tokens", field)
            pooling = Pooling(type_ids, num_unpooled, request.dimensions, request.normalize)
            inputs.append((token_ids, pooling))
        identity = self._info.identity
        return PoolingJob(claim=request.claim, model_identity=identity, inputs=inputs, trace=request.trace)

    def tokenize(self, prompt: Prompt) -> list[Token]:
        """A WordPiece token has no bytes of its own, so each is spelled as the vocabulary has it."""
        if not isinstance(prompt, TextPrompt):
            raise RequestError("this model takes plain text: send prompt, not messages", "messages")
        (framed,) = self._plain[prompt.add_special_tokens].frame([prompt.text], None, "", _MOST_TO_TOKENIZE)
        if framed.length > _MOST_TO_TOKENIZE:
            raise RequestError(f"prompt has more than {_MOST_TO_TOKENIZE} tokens", "prompt")
        names = self._tokenizer.convert_ids_to_tokens(framed.token_ids)
        return [Token(i, name.encode()) for i, name in zip(framed.token_ids, names, strict=True)]

    def detokenize(self, token_ids: list[int], skip_special_tokens: bool) -> str:
        if len(token_ids) > _MOST_TO_TOKENIZE:
            raise RequestError(f"tokens has more than {_MOST_TO_TOKENIZE} ids", "tokens")
        check_ids("tokens", token_ids, self._info.vocab_size)
        return self._tokenizer.decode(token_ids, skip_special_tokens=skip_special_tokens)

    def _choose_limit(self, truncate_to: int | None) -> int:
        most = self._info.max_seq_len
        if truncate_to is not None and truncate_to > most:
            raise RequestError(
                f"truncate_prompt_tokens is {truncate_to}, but the model takes {most}",
                "truncate_prompt_tokens",
            )
        return most if truncate_to is None or truncate_to < 0 else truncate_to

    def _frame(self, request: PoolingRequest, limit: int) -> tuple[Iterable[Framed], int]:
        """The inputs, and how many of each one's first tokens stay out of the pool."""
        if not isinstance(request.inputs[0], str):
            if request.prompt_name is not None:
                raise RequestError("token ids are used as given, so they take no prompt_name", "prompt_name")
            return self._take_ids(request.inputs, limit), 0
        prompt = self._choose_prompt(request)
        framing = self._framing if request.add_special_tokens else self._plain[False]
        num_unpooled = framing.count_prompt(prompt) if prompt and not self._recipe.pools_prompt else 0
        return framing.frame(request.inputs, request.query, prompt, limit), num_unpooled

    def _take_ids(self, inputs: list[list[int]], limit: int) -> Iterator[Framed]:
        for index, token_ids in enumerate(inputs):
            check_ids(f"input[{index}]", token_ids[:limit], self._info.vocab_size)
            yield Framed(token_ids[:limit], [], len(token_ids))

    def _choose_prompt(self, request: PoolingRequest) -> str:
        prompts = self._recipe.prompts
        if (name := request.prompt_name) is not None:
            if name not in prompts:
                known = ", ".join(prompts) or "none"
                raise RequestError(f"the model has no prompt {name[:64]!r}; it has {known}", "prompt_name")
            return prompts[name]
        if request.role is None:
            return self._recipe.default_prompt
        return next(filter(None, map(prompts.get, _PROMPT_NAMES[request.role])), "")
