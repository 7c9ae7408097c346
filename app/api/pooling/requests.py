"""The two request bodies. Each translates itself to a `PoolingRequest`, and writes its own reply."""

import base64
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from stopline.app.api.http.door import Arrival
from stopline.app.api.validation import Body, Int, Items, NeutralValues, Strict, TokenId, Whole
from stopline.deployments.errors import RequestError
from stopline.deployments.messages import Claim
from stopline.deployments.pooling import PoolingRequest, Vectors

Json = dict[str, Any]
Positive = Annotated[int, Field(ge=1, lt=2**31), Whole]


class PoolingBody(Body):
    bookkeeping: ClassVar[frozenset[str]] = Body.bookkeeping | {"request_id"}

    model: str | None = None
    prompt_name: str | None = None
    """One of the prompts in the model's sentence-transformers files, to put before the text."""
    truncate: bool = False
    """Cut an input that is too long for the model, instead of refusing it."""
    truncate_prompt_tokens: Int | None = None
    """Cut each input to this many tokens; -1 is the model's limit."""
    priority: Int = 0
    """Among the requests of one API key, lower ones go first."""

    def translate(self, arrival: Arrival) -> PoolingRequest:
        raise NotImplementedError

    def reply(self, request_id: str, model: str, vectors: Vectors) -> Json:
        raise NotImplementedError

    def _request(self, arrival: Arrival, field: str, inputs: list[Any], **options: Any) -> PoolingRequest:
        if not inputs:
            raise RequestError(f"{field} is empty", field)
        length = self.truncate_prompt_tokens
        if length is not None and length < 1 and length != -1:
            raise RequestError("truncate_prompt_tokens must be positive, or -1", "truncate_prompt_tokens")
        return PoolingRequest(
            claim=Claim(priority=self.priority, arrived_at=arrival.at, request_id=arrival.id),
            inputs=inputs,
            prompt_name=self.prompt_name,
            truncate_to=length or (-1 if self.truncate else None),
            **options,
        )


class EmbeddingRequest(PoolingBody):
    unsupported: ClassVar[NeutralValues] = {
        "messages": (),
        "stream": (False,),
        "embed_dtype": ("float32",),
        "output_dtype": ("float",),
        "output_dimension": (),
        "truncation_direction": ("right", "Right"),
    }

    input: str | Items[str] | Items[TokenId] | Items[Items[TokenId]]
    """A text, token ids, or a list of either."""
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Positive | None = None
    """Keep only this many of each embedding's first values."""
    normalize: bool | None = None
    """Scale each embedding to length 1. Unset, as the model's files say."""
    input_type: Literal["query", "document", "passage"] | None = None
    """Use the model's prompt for that kind of text, if it has one."""
    add_special_tokens: bool = True

    def translate(self, arrival: Arrival) -> PoolingRequest:
        given = self.input
        is_single = isinstance(given, str) or (bool(given) and isinstance(given[0], int))
        return self._request(
            arrival,
            "input",
            [given] if is_single else list(given),
            role="document" if self.input_type == "passage" else self.input_type,
            add_special_tokens=self.add_special_tokens,
            dimensions=self.dimensions,
            normalize=self.normalize,
        )

    def reply(self, request_id: str, model: str, vectors: Vectors) -> Json:
        data = [
            {"object": "embedding", "index": index, "embedding": self._encode(row)}
            for index, row in enumerate(vectors.rows)
        ]
        return {"object": "list", "model": model, "data": data, "usage": _usage(vectors)}

    def _encode(self, row: bytes) -> str | list[float]:
        if self.encoding_format == "base64":
            return base64.b64encode(row).decode()
        return np.frombuffer(row, "<f4").tolist()


class Document(Strict):
    text: str


class RerankRequest(PoolingBody):
    unsupported: ClassVar[NeutralValues] = {
        "stream": (False,),
        "rank_fields": (["text"],),
        "max_chunks_per_doc": (),
        "max_tokens_per_doc": (),
        "truncation_direction": ("right", "Right"),
    }

    query: str
    documents: Items[str | Document]
    top_n: Annotated[int, Field(ge=0, lt=2**31), Whole] = 0
    """Return only this many of the best; 0 is all."""
    return_documents: bool = True

    def translate(self, arrival: Arrival) -> PoolingRequest:
        return self._request(arrival, "documents", list(map(_text, self.documents)), query=self.query)

    def reply(self, request_id: str, model: str, vectors: Vectors) -> Json:
        scores = np.frombuffer(b"".join(vectors.rows), "<f4")
        results = []
        for index in np.argsort(-scores, kind="stable")[: self.top_n or None].tolist():
            document = {"document": {"text": _text(self.documents[index])}} if self.return_documents else {}
            results.append({"index": index, "relevance_score": float(scores[index]), **document})
        return {"id": f"rerank-{request_id}", "model": model, "results": results, "usage": _usage(vectors)}


def _text(document: str | Document) -> str:
    return document if isinstance(document, str) else document.text


def _usage(vectors: Vectors) -> Json:
    return {"prompt_tokens": vectors.num_tokens, "total_tokens": vectors.num_tokens}
