"""Holds finished answers and calls to the schemas that their grammar could enforce only in part."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from stopline.deployments.messages import Delta, Job, PreparedPrompt
from stopline.deployments.messages.errors import RequestError
from stopline.deployments.preprocess.schemas.validate import find_violation
from stopline.deployments.preprocess.workers.processes import run_in_worker
from stopline.deployments.preprocess.workers.threads import FairThreadPool

VIOLATION = "schema_violation"

_FindViolation = Callable[[dict[str, Any], str], Awaitable[str | None]]


def make_checkers(job: Job, threads: FairThreadPool) -> list["SchemaChecker"]:
    """One for each choice, or none if the job has nothing to check."""
    if not any(prompt.checks for prompt in job.prompts):
        return []
    find = partial(threads.run, job.queue_key, run_in_worker, find_violation)
    return [SchemaChecker(prompt, find) for prompt in job.prompts for _ in range(job.n)]


class SchemaChecker:
    def __init__(self, prompt: PreparedPrompt, find: _FindViolation) -> None:
        self._find = find
        self._prompt = prompt
        self._text: list[str] = []
        self._called: str | None = None
        self._arguments: list[str] = []

    async def feed(self, delta: Delta) -> None:
        """Raises `RequestError` for a delta that would show a wrong value to be complete."""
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
            await self._hold_to(prompt.checks.answer, text, "the answer", "response_format")

    async def _check_call(self) -> None:
        if self._prompt.checks and (schema := self._prompt.checks.calls.get(self._called or "")):
            what = f"the call to {self._called!r:.66}"
            await self._hold_to(schema, "".join(self._arguments) or "{}", what, "tools")

    async def _hold_to(self, schema: dict[str, Any], text: str, what: str, field: str) -> None:
        try:
            violation = await self._find(schema, text)
        except ValueError as error:
            raise RequestError(f"{what} could not be checked against its schema: {error}", field) from None
        if violation:
            raise RequestError(
                f"{what} that the model wrote breaks its schema: {violation}", field, VIOLATION
            )
