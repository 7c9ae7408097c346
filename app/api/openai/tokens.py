"""`/tokenize`, `/detokenize` and `/tokenizer_info`, in vLLM's form."""

import asyncio
from typing import Any

from pydantic import Field, model_validator
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from stopline.app.api.http.body import read_request
from stopline.app.api.http.openapi import takes
from stopline.app.api.http.responses import JsonResponse
from stopline.app.api.openai.conversation import Conversation, Message
from stopline.app.api.registry import ModelRegistry
from stopline.app.api.schema.fields import token_text
from stopline.app.api.schema.validation import Body, Items, TokenId
from stopline.deployments.messages import Prompt, TextPrompt
from stopline.deployments.messages.config import Limits
from stopline.deployments.messages.errors import RequestError


class TokenizeRequest(Conversation):
    model: str | None = None
    prompt: str | None = None
    messages: Items[Message] = Field(default_factory=list)
    add_special_tokens: bool = True
    """Let the tokenizer add its BOS to `prompt`."""
    return_token_strs: bool = False

    @model_validator(mode="before")
    @classmethod
    def _take_chat_as_prompt(cls, data: Any) -> Any:
        """lm-eval leaves the chat template to the server in this way."""
        match data:
            case {"prompt": [*_, {"role": role}] as chat, **rest} if "messages" not in rest:
                return {"messages": chat, "continue_final_message": role == "assistant", **rest}
        return data

    def text_or_chat(self, limits: Limits) -> Prompt:
        if (self.prompt is None) != bool(self.messages):
            raise RequestError("send either prompt or messages", "prompt")
        if self.prompt is None:
            return self.to_prompt(limits)
        return TextPrompt(self.prompt, self.add_special_tokens)


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: Items[TokenId]
    skip_special_tokens: bool = False


def routes(models: ModelRegistry) -> list[BaseRoute]:
    @takes(TokenizeRequest)
    async def tokenize(http: Request) -> Response:
        """The tokens that the model would see for a prompt or a chat."""
        body = await read_request(http, TokenizeRequest, models.settings)
        service = models.find(body.model)
        tokens = await service.tokenize(await asyncio.to_thread(body.text_or_chat, service.settings))
        reply = {
            "count": len(tokens),
            "max_model_len": service.model.max_seq_len,
            "tokens": [token.id for token in tokens],
            "token_strs": [token_text(token) for token in tokens] if body.return_token_strs else None,
        }
        return JsonResponse(reply)

    @takes(DetokenizeRequest)
    async def detokenize(http: Request) -> Response:
        """The text of token ids."""
        body = await read_request(http, DetokenizeRequest, models.settings)
        service = models.find(body.model)
        return JsonResponse({"prompt": await service.detokenize(body.tokens, body.skip_special_tokens)})

    def tokenizer_info(http: Request) -> Response:  # Starlette runs a plain function in a thread
        """The special tokens and the chat template of the model that the query's `model` names."""
        name = http.query_params.get("model")
        info = models.find(name).model
        # lm-eval names no model when it tokenizes, so it would send one model the ids of another.
        others = (
            () if name else (models.find(each).model for each in models.names if not models.failure(each))
        )
        if any(each.task == "generate" and each.identity != info.identity for each in others):
            raise RequestError("this server's models have different tokenizers; add ?model=NAME", "model")
        return JsonResponse({**info.tokenizer_info, "model_max_length": info.max_seq_len})

    return [
        Route("/tokenizer_info", tokenizer_info),
        Route("/tokenize", tokenize, methods=["POST"]),
        Route("/detokenize", detokenize, methods=["POST"]),
    ]
