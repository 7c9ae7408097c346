"""The server's models, by the names that requests give."""

import asyncio
from collections.abc import Sequence

from stopline.app.api.http.errors import HttpError
from stopline.app.graph.settings import Settings
from stopline.app.ingress.service import FailedModel, Service
from stopline.deployments.messages import Task


class Fleet:
    """`settings` are the server's own. Each service has those of its model."""

    def __init__(self, settings: Settings, models: Sequence[Service | FailedModel]) -> None:
        self.settings = settings
        self.services = [model for model in models if not isinstance(model, FailedModel)]
        # Two entries may serve one checkpoint. Its id then leads to the first, unless it names the other.
        self._by_name = {model.settings.model_names[0]: model for model in models}
        for model in models:
            for name in model.settings.model_names:
                self._by_name.setdefault(name, model)

    @classmethod
    def of(cls, service: Service) -> "Fleet":
        return cls(service.settings, [service])

    @property
    def names(self) -> list[str]:
        """Of failed models too."""
        return list(self._by_name)

    def has(self, name: str) -> bool:
        return name in self._by_name

    def failure(self, name: str | None) -> str | None:
        """Why this known model cannot be served, if it cannot."""
        model = self._look_up(name)
        return model.reason if isinstance(model, FailedModel) else None

    def find(self, name: str | None, task: Task = "generate") -> Service:
        """A request that names no model gets the first that may have its task."""
        model = self._look_up(name, task)
        if isinstance(model, FailedModel):
            message = f"model {model.settings.model_names[0]!r} failed to load: {model.reason}"
            raise HttpError(503, message, "model")
        return model

    async def is_ready(self) -> bool:
        """One model is enough: a load balancer must not take the others out with a broken one."""
        return any(await asyncio.gather(*(service.is_ready() for service in self.services)))

    def _look_up(self, name: str | None, task: Task = "generate") -> Service | FailedModel:
        if not name:
            return min(self._by_name.values(), key=lambda model: not _may_do(model, task))
        if name not in self._by_name:
            message = f"model {name[:200]!r} does not exist; this server has {', '.join(self._by_name)}"
            raise HttpError(404, message, "model", code="model_not_found")
        return self._by_name[name]


def _may_do(model: Service | FailedModel, task: Task) -> bool:
    """The files of a model that failed may not have been read."""
    if isinstance(model, FailedModel):
        return model.settings.task == task or (model.settings.task == "auto" and task == "generate")
    return model.model.task == task
