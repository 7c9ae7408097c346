"""A Serve application of your own, with Stopline as one of its parts.

    serve run --app-dir docs/examples compose:build model=HuggingFaceTB/SmolLM2-360M-Instruct
    curl localhost:8000 -d 'The bridge reopened on Monday, after two years of repairs.'

To share a Stopline that is running already, deploy `Headliner.bind(serve.get_app_handle("default"))`.
"""

from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.requests import Request
from starlette.responses import PlainTextResponse

import stopline


@serve.deployment
class Headliner:
    def __init__(self, llm: DeploymentHandle) -> None:
        self.llm = llm

    async def write_headline(self, story: str) -> str:
        messages = [
            {"role": "system", "content": "Reply with a short headline for the user's story."},
            {"role": "user", "content": story},
        ]
        answer = await self.llm.generate.remote({"messages": messages, "max_tokens": 30, "stop": "\n"})
        return answer["text"].strip()

    async def __call__(self, request: Request) -> PlainTextResponse:
        try:
            return PlainTextResponse(await self.write_headline((await request.body()).decode()))
        except ValueError:
            return PlainTextResponse("The story is too long, or is not UTF-8.", status_code=400)


def build(args: dict) -> serve.Application:
    return Headliner.bind(stopline.build(args))
