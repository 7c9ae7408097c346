"""A group that can take no more adapters is drained and replaced, and no request is lost."""

import asyncio

from stopline.deployments.engine.backend import GROUP_SPENT
from stopline.deployments.messages.errors import ServingError
from tests.support.api import serving
from tests.support.local import local_service
from tests.support.waiting import eventually


async def test_running_answers_end_on_the_old_group_and_the_others_wait_for_the_new(reciter, monkeypatch):
    def refuse(*_):
        raise ServingError("overloaded", "no room for an adapter", code=GROUP_SPENT)

    with local_service(reciter, max_resumes=0) as service:
        async with serving(service) as api:

            def ask(prompt, max_tokens):
                body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
                return asyncio.create_task(api.http.post("/v1/completions", json=body))

            old, group = service.replica, service.group
            monkeypatch.setattr(
                old, "_notify_broken", lambda: service.replica is old and service.break_engine()
            )
            running = ask("6", 200)
            await eventually(lambda: group.stats.running)
            monkeypatch.setattr(group._backend, "submit", refuse)
            spending = ask("1", 2)
            await eventually(lambda: len(group.submitted) == 2)
            replies = await asyncio.gather(running, spending, ask("2", 1))
        texts = [reply.json()["choices"][0]["text"] for reply in replies]
        assert texts == [" tick tock" * 100, " Oaks have", " first"]
        assert service.replica is not old
        assert (len(group.submitted), len(service.group.submitted)) == (2, 2)
