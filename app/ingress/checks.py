"""Holds finished answers and calls to the schemas that their grammar could enforce only in part."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from stopline.deployments.errors import RequestError
from stopline.deployments.messages import Delta, Job, PreparedPrompt
from stopline.deployments.preprocess.apart import run_apart
from stopline.deployments.preprocess.schemas.validate import find_violation

VIOLATION = "schema_violation"

_threads = ThreadPoolExecutor(8, thread_name_prefix="check")  # each waits for a process


class Checker:
    def __init__(self, job: Job) -> None:
        self._answers = [_Answer(prompt) for prompt in job.prompts for _ in range(job.n)]

    @classmethod
    def of(cls, job: Job) -> "Checker | None":
        return cls(job) if any(prompt.checks for prompt in job.prompts) else None

    async def feed(self, delta: Delta) -> None:
        """Raises `RequestError` for a delta that would show a wrong value to be complete."""
        await self._answers[delta.index].feed(delta)


class _Answer:
    def __init__(self, prompt: PreparedPrompt) -> None:
        self._prompt = prompt
        self._text: list[str] = []
        self._called: str | None = None
        self._arguments: list[str] = []

    async def feed(self, delta: Delta) -> None:
        self._text.append(delta.text)
        for call in delta.tool_calls:
            if call.name is not None:
                await self._check_call()
                self._called, self._arguments = call.name, []
            self._arguments.append(call.arguments)
        if delta.finish is None or delta.finish.reason == "length":
            return
        await self._check_call()
        prompt = self._prompt
        if self._called is None and prompt.checks and prompt.checks.answer:
            text = prompt.grammar_prefix + "".join(self._text).removeprefix(prompt.echo)
            await _hold_to(prompt.checks.answer, text, "the answer", "response_format")

    async def _check_call(self) -> None:
        if self._prompt.checks and (schema := self._prompt.checks.calls.get(self._called or "")):
            what = f"the call to {self._called!r:.66}"
            await _hold_to(schema, "".join(self._arguments) or "{}", what, "tools")


async def _hold_to(schema: dict[str, Any], text: str, what: str, field: str) -> None:
    loop = asyncio.get_running_loop()
    try:
        violation = await loop.run_in_executor(_threads, run_apart, find_violation, schema, text)
    except ValueError as error:
        raise RequestError(f"{what} could not be checked against its schema: {error}", field) from None
    if violation:
        raise RequestError(f"{what} that the model wrote breaks its schema: {violation}", field, VIOLATION)
