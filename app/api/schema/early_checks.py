"""Refuses an oversized request in the thread that parsed it, since sending it to a stage holds the loop."""

from stopline.app.ingress.service import Service
from stopline.deployments.messages import ChatPrompt, Request, TokenPrompt
from stopline.deployments.messages.errors import CONTEXT_OVERFLOW, RequestError
from stopline.deployments.preprocess.limits import check_request, check_tools

_ANY_ID = 2**31  # the preprocessor holds ids to the vocabulary


def check_early(request: Request, service: Service) -> None:
    check_request(request, service.settings, _ANY_ID)
    context = service.model.max_seq_len
    for prompt in request.prompts:
        if isinstance(prompt, ChatPrompt):
            check_tools(prompt, service.settings)
        elif isinstance(prompt, TokenPrompt) and not request.truncate_prompt_tokens:
            size = len(prompt.token_ids)
            if size >= context:
                raise RequestError(
                    f"the prompt has {size} tokens, which leaves no room for an answer: "
                    f"this model's maximum context length is {context} tokens",
                    "prompt",
                    CONTEXT_OVERFLOW,
                )
