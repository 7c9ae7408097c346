"""The request bodies. Each translates itself to a `Request`, and writes its own reply."""

import base64
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field, model_validator

from stopline.app.api.http.middleware import Arrival
from stopline.app.api.schema.validation import Body, Int, Items, NeutralValues, Strict, TokenId, Whole
from stopline.deployments.messages import PoolingParams, Request, Side, TextPrompt, TokenPrompt
from stopline.deployments.messages.errors import RequestError

Json = dict[str, Any]
Positive = Annotated[int, Field(ge=1, lt=2**31), Whole]
Limit = Annotated[int, Field(ge=0, lt=2**31), Whole]  # 0 is none

_SIDES: dict[object, Side] = {"START": "left", "END": "right", "Left": "left", "Right": "right"}
_ROLES = {
    **dict.fromkeys(("query", "search_query", "retrieval.query"), "query"),
    **dict.fromkeys(("document", "passage", "search_document", "retrieval.passage"), "document"),
    **dict.fromkeys(("clustering", "separation"), "clustering"),
    "classification": "classification",
    "text-matching": "similarity",
}
_MEDIA = frozenset({"image", "image_url", "audio", "video", "pdf"})


class Document(Strict):
    text: str

    @model_validator(mode="before")
    @classmethod
    def _refuse_media(cls, data: Any) -> Any:
        if isinstance(data, dict) and (kind := next((each for each in _MEDIA if data.get(each)), None)):
            raise RequestError(f"an input has {kind}, but the model takes only text", kind)
        return data


class PoolingBody(Body):
    bookkeeping: ClassVar[frozenset[str]] = Body.bookkeeping | {"request_id", "cache_salt"}
    unsupported: ClassVar[NeutralValues] = {
        **dict.fromkeys(("instruction", "prompt", "chat_template", "chat_template_kwargs", "max_length"), ()),
        "stream": (False,),
    }

    model: str | None = None
    prompt_name: str | None = None
    """One of the prompts in the model's sentence-transformers files, to put before the text."""
    truncate: bool | Literal["NONE", "START", "END"] | None = None
    """Cut an input that is too long for the model, instead of refusing it. Unset, `auto_truncate` decides."""
    truncation: bool | None = None
    """Voyage's name for `truncate`."""
    truncate_prompt_tokens: Int | None = None
    """Cut each input to this many tokens; -1 is the model's limit."""
    truncation_side: Side | None = None
    """Where a cut removes text. Unset, as the tokenizer's files say."""
    truncation_direction: Side | Literal["Left", "Right"] | None = None
    """TEI's name for `truncation_side`."""
    priority: Int = 0
    """Among the requests of one API key, lower ones go first."""
    service_tier: str = "auto"
    """`flex` runs only on spare capacity, as a batch does. Any other tier is the ordinary one."""

    def translate(self, arrival: Arrival) -> Request:
        raise NotImplementedError

    def reply(self, request_id: str, model: str, vectors: list[bytes]) -> Json:
        raise NotImplementedError

    def reshape(self, reply: Json) -> Any:
        """The reply as this request's HTTP client reads it."""
        return reply

    def _request(self, arrival: Arrival, field: str, inputs: list[Any], **options: Any) -> Request:
        if not inputs:
            raise RequestError(f"{field} is empty", field)
        length = self.truncate_prompt_tokens
        if length is not None and length < 1 and length != -1:
            raise RequestError("truncate_prompt_tokens must be positive, or -1", "truncate_prompt_tokens")
        truncate = self.truncate != "NONE" if isinstance(self.truncate, str) else self.truncate
        pooling = PoolingParams(
            prompt_name=self.prompt_name,
            truncate=_agree(truncate=truncate, truncation=self.truncation),
            truncate_to=length,
            truncation_side=_agree(
                truncation_side=self.truncation_side,
                truncation_direction=_SIDES.get(self.truncation_direction, self.truncation_direction),
                truncate=_SIDES.get(self.truncate),
            ),
            **options,
        )
        return Request(
            id=arrival.id,
            arrived_at=arrival.at,
            priority=self.priority,
            is_flex=self.service_tier == "flex",
            prompts=[
                TokenPrompt(each) if isinstance(each, list) else TextPrompt(_text(each)) for each in inputs
            ],
            pooling=pooling,
        )


class _EmbeddingBody(PoolingBody):
    unsupported: ClassVar[NeutralValues] = {
        **PoolingBody.unsupported,
        **dict.fromkeys(("output_dtype", "encoding_type", "embedding_type"), ("float", ["float"])),
        **dict.fromkeys(("late_chunking", "return_multivector"), (False,)),
        "embedding_types": (["float"],),
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
        "modality": ("text",),
        "messages": (),
        "images": (),
    }

    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Positive | None = None
    """Keep only this many of each embedding's first values."""
    output_dimension: Positive | None = None
    """Voyage's name for `dimensions`."""
    normalize: bool | None = None
    """Scale each embedding to length 1. Unset, as the model's files say."""
    normalized: bool | None = None
    """Jina's name for `normalize`."""
    use_activation: bool | None = None
    """vLLM's name for `normalize`."""
    input_type: (
        Literal[
            "query", "document", "passage", "search_query", "search_document", "classification", "clustering"
        ]
        | None
    ) = None
    """Use the model's prompt for that kind of text, if it has one."""
    task: (
        Literal["retrieval.query", "retrieval.passage", "classification", "separation", "text-matching"]
        | None
    ) = None
    """Jina's form of `input_type`."""
    add_special_tokens: bool = True
    """`false` leaves out the tokenizer's special tokens, and vouches for token ids that lack them."""

    def reply(self, request_id: str, model: str, vectors: list[bytes]) -> Json:
        data = [
            {"object": "embedding", "index": index, "embedding": self._encode(row)}
            for index, row in enumerate(vectors)
        ]
        return {"object": "list", "model": model, "data": data}

    def _embed(self, arrival: Arrival, field: str, given: Any, normalize: bool | None) -> Request:
        is_single = isinstance(given, str) or (bool(given) and isinstance(given[0], int))
        asked = _agree(
            normalize=self.normalize, normalized=self.normalized, use_activation=self.use_activation
        )
        return self._request(
            arrival,
            field,
            [given] if is_single else given,
            role=_agree(input_type=_ROLES.get(self.input_type or ""), task=_ROLES.get(self.task or "")),
            add_special_tokens=self.add_special_tokens,
            dimensions=_agree(dimensions=self.dimensions, output_dimension=self.output_dimension),
            normalize=normalize if asked is None else asked,
        )

    def _encode(self, row: bytes) -> str | list[float]:
        if self.encoding_format == "base64":
            return base64.b64encode(row).decode()
        return np.frombuffer(row, "<f4").tolist()


class EmbeddingRequest(_EmbeddingBody):
    input: str | Items[str] | Items[TokenId] | Items[Items[TokenId]] | Items[Document]
    """A text, token ids, or a list of either."""

    def translate(self, arrival: Arrival) -> Request:
        return self._embed(arrival, "input", self.input, normalize=None)


class TeiEmbedRequest(_EmbeddingBody):
    inputs: str | Items[str] | Items[TokenId] | Items[Items[TokenId]]

    def translate(self, arrival: Arrival) -> Request:
        return self._embed(arrival, "inputs", self.inputs, normalize=True)

    def reshape(self, reply: Json) -> Any:
        return [each["embedding"] for each in reply["data"]]


class RerankRequest(PoolingBody):
    unsupported: ClassVar[NeutralValues] = {
        **PoolingBody.unsupported,
        **dict.fromkeys(("max_chunks_per_doc", "max_doc_length", "relevant_spans"), ()),
        **dict.fromkeys(("min_score", "score_threshold", "activation", "softmax"), ()),
        "rank_fields": (["text"],),
        "return_embeddings": (False,),
    }

    query: str | Document
    documents: str | Items[str | Document] | None = None
    texts: Items[str] | None = None
    """TEI's name for `documents`. It asks for TEI's reply, with scores from 0 to 1."""
    passages: Items[Document] | None = None
    """NVIDIA NIM's name for `documents`. It asks for NIM's reply, with logits."""
    top_n: Limit | None = None
    """Return only this many of the best; 0 is all."""
    top_k: Limit | None = None
    """Voyage's name for `top_n`."""
    return_documents: bool | None = None
    """Unset, the reply has the texts, except in TEI's form."""
    return_text: bool | None = None
    """TEI's name for `return_documents`."""
    max_tokens_per_doc: Limit = 0
    """Cut each document to this many tokens, or further if the model needs it."""
    max_tokens_per_query: Limit = 0
    use_activation: bool | None = None
    """`true` gives scores from 0 to 1, and `false` logits. Unset, as the model's files say."""
    normalize: bool | None = None
    """Another name for `use_activation`."""
    raw_scores: bool | None = None
    """TEI's opposite of `use_activation`."""

    def translate(self, arrival: Arrival) -> Request:
        field, documents = self._choose_documents()
        _agree(top_n=self.top_n, top_k=self.top_k)
        _agree(return_documents=self.return_documents, return_text=self.return_text)
        cooked = None if self.raw_scores is None else not self.raw_scores
        asked = _agree(use_activation=self.use_activation, normalize=self.normalize, raw_scores=cooked)
        return self._request(
            arrival,
            field,
            documents,
            query=_text(self.query),
            max_document_tokens=self.max_tokens_per_doc,
            max_query_tokens=self.max_tokens_per_query,
            normalize={"texts": True, "passages": False}.get(field) if asked is None else asked,
        )

    def reply(self, request_id: str, model: str, vectors: list[bytes]) -> Json:
        scores, (field, documents) = np.frombuffer(b"".join(vectors), "<f4"), self._choose_documents()
        asked = _agree(return_documents=self.return_documents, return_text=self.return_text)
        shows_text = field == "documents" if asked is None else asked
        results = []
        for index in np.argsort(-scores, kind="stable")[: self.top_n or self.top_k or None].tolist():
            document = {"document": {"text": _text(documents[index])}} if shows_text else {}
            results.append({"index": index, "relevance_score": float(scores[index]), **document})
        return {"id": f"rerank-{request_id}", "model": model, "results": results}

    def reshape(self, reply: Json) -> Any:
        results = reply["results"]
        if self.texts is not None:
            return [
                {"index": each["index"], "score": each["relevance_score"], **each.get("document", {})}
                for each in results
            ]
        if self.passages is not None:
            rankings = [{"index": each["index"], "logit": each["relevance_score"]} for each in results]
            return {"rankings": rankings, "usage": reply["usage"]}
        if self.top_k is not None or self.truncation is not None:  # Voyage's clients read `data`
            data = [{name: each[name] for name in ("index", "relevance_score")} for each in results]
            for row, each in zip(data, results if self.return_documents else (), strict=False):
                row["document"] = each["document"]["text"]
            return reply | {"data": data}
        return reply

    def _choose_documents(self) -> tuple[str, list[Any]]:
        names = [name for name in ("documents", "texts", "passages") if getattr(self, name) is not None]
        if len(names) != 1:
            problem = f"send only one of {' and '.join(names)}" if names else "documents is required"
            raise RequestError(problem, "documents")
        given = getattr(self, names[0])
        return names[0], [given] if isinstance(given, str) else given


def _agree(**values: Any) -> Any:
    """The value of a field that has several names, or None. Raises `RequestError` if they differ."""
    given = {name: value for name, value in values.items() if value is not None}
    if len(set(given.values())) > 1:
        raise RequestError(f"{' and '.join(given)} disagree: send one of them", next(iter(given)))
    return next(iter(given.values()), None)


def _text(document: Any) -> Any:
    return document.text if isinstance(document, Document) else document
