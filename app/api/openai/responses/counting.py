"""Counts a request's input tokens as its response's usage would."""

from stopline.app.ingress.service import Service
from stopline.deployments.messages import ChatPrompt, Request
from stopline.deployments.messages.errors import RequestError
from stopline.deployments.preprocess.chat.truncation import Shortenings, answer_room


async def count_input(request: Request, service: Service) -> int:
    prompt = request.prompts[0]
    if request.truncate_history and isinstance(prompt, ChatPrompt):
        context, choices = service.model.max_seq_len, Shortenings(prompt)
        limit = context - max(1, answer_room(request.max_tokens, context))
        low, high = 0, len(choices) - 1
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if await _fits(choices[middle], limit, service) else (middle + 1, high)
        prompt = choices[low]
    return len(await service.tokenize(prompt))


async def _fits(prompt: ChatPrompt, limit: int, service: Service) -> bool:
    try:
        return len(await service.tokenize(prompt)) <= limit
    except RequestError:  # too long to tokenize; any other fault comes up again in the end
        return False
