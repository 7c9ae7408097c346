"""The server's models, by the names that requests give."""

import asyncio
import copy
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, islice

from stopline.app.api.adapters import AdaptedService, Adapters
from stopline.app.api.http.errors import HIDES_CAUSES, HttpError
from stopline.app.api.http.key_file import Tenant
from stopline.app.api.http.keys import CALLER
from stopline.app.control.operations import Control
from stopline.app.graph.settings import Settings
from stopline.app.ingress.service import UNLOADED, FailedModel, Service
from stopline.deployments.messages import Task

_MAX_LISTED, _MAX_SUGGESTED = 1000, 20  # of the adapters under each `lora_root`


class ModelRegistry:
    """`settings` are the server's own. Each service has those of its model. An adapter counts as a model.

    Each answer is for the caller, to whom a model that its key may not use does not exist.
    """

    def __init__(self, settings: Settings, models: Sequence[Service | FailedModel]) -> None:
        self.control: Control | None = None  # what loads and unloads models, in a server on Ray
        self.on_update: list[Callable[[], None]] = []
        self._fill(settings, models)

    def update(self, settings: Settings, models: Sequence[Service | FailedModel]) -> None:
        """All at once, since requests are translated on other threads."""
        updated = copy.copy(self)
        updated._fill(settings, models)
        vars(self).update(vars(updated))
        for listener in self.on_update:
            listener()

    def _fill(self, settings: Settings, models: Sequence[Service | FailedModel]) -> None:
        self.settings = settings
        self.services = [model for model in models if not isinstance(model, FailedModel)]
        # Two entries may serve one checkpoint. Its id then leads to the first, unless it names the other.
        self._by_name = {model.settings.model_names[0]: model for model in models}
        for model in models:
            for name in model.settings.model_names:
                self._by_name.setdefault(name, model)
        self._roots: list[Adapters] = []
        for model in models:
            if isinstance(model, FailedModel):
                self._by_name |= dict.fromkeys(model.settings.lora_adapters, model)
            elif model.settings.has_adapters:
                adapters = Adapters(model)
                self._by_name |= {name: adapters.service(name) for name in model.settings.lora_adapters}
                self._roots += [adapters] if model.settings.lora_root else []

    @classmethod
    def of(cls, service: Service) -> "ModelRegistry":
        return cls(service.settings, [service])

    @property
    def names(self) -> list[str]:
        """Of failed models too. With a `lora_root`, this reads the disk."""
        return self._list(_MAX_LISTED)

    def list_origins(self) -> list[str]:
        """Of all that are served, whoever asks."""
        return [name_origin(service) for service in self.services]

    def has(self, name: str) -> bool:
        return self._get(name) is not None

    def failure(self, name: str | None) -> str | None:
        """Why this known model cannot be served, if it cannot."""
        model = self._look_up(name)
        if not isinstance(model, FailedModel):
            return None
        return "it failed to load; see the server's log" if HIDES_CAUSES.get() else model.reason

    def settings_of(self, name: str | None) -> Settings:
        """Of a failed model too."""
        return self._look_up(name).settings

    def is_adapter(self, name: str) -> bool:
        model = self._look_up(name)
        return isinstance(model, AdaptedService) or name not in model.settings.model_names

    def find(self, name: str | None, task: Task = "generate") -> Service:
        """A request that names no model gets the first that may have its task."""
        model = self._look_up(name, task)
        if isinstance(model, FailedModel):
            cause = "has been unloaded" if model.reason == UNLOADED else f"failed to load: {model.reason}"
            raise HttpError(503, f"model {name or model.settings.model_names[0]!r} {cause}", "model")
        return model

    def check_room(self) -> None:
        """Refuses before a body is read, if no model could take what it holds."""
        if self.services and all(service.is_full for service in self.services):
            raise HttpError(429, "the server is full (max_open_requests)")

    async def is_ready(self) -> bool:
        """One model is enough: a load balancer must not take the others out with a broken one."""
        return any(await asyncio.gather(*(service.is_ready() for service in self.services)))

    def _look_up(self, name: str | None, task: Task = "generate") -> Service | FailedModel:
        if not name:
            tenant = CALLER.get().identify()
            if models := [model for each, model in self._by_name.items() if self._may_use(tenant, each)]:
                return min(models, key=lambda model: not _may_do(model, task))
            name = next(iter(self._list(1)), "")
        if (model := self._get(name)) is None:
            known = ", ".join(self._list(_MAX_SUGGESTED)) or "none"
            message = f"model {name[:200]!r} does not exist; this server has {known}"
            raise HttpError(404, message, "model", code="model_not_found")
        return model

    def _get(self, name: str) -> Service | FailedModel | None:
        if not self._may_use(CALLER.get().identify(), name):
            return None
        if name in self._by_name:
            return self._by_name[name]
        owners = [each for each in self._roots if each.catalog.is_in_root(name)]
        if len(owners) < 2:
            return owners[0].service(name) if owners else None
        if owner := next((each for each in owners if each.is_base_of(name)), None):
            return owner.service(name)
        reason = "several models have it under lora_root, and its base_model_name_or_path is none of them"
        return FailedModel(owners[0].service(name).settings, reason)

    def _list(self, most_of_a_root: int) -> list[str]:
        may_use = partial(self._may_use, CALLER.get().identify())
        found = (islice(filter(may_use, each.catalog.list_root()), most_of_a_root) for each in self._roots)
        return list(dict.fromkeys(chain(filter(may_use, self._by_name), *found)))

    def _may_use(self, tenant: Tenant, name: str) -> bool:
        """A key that names a model has it under all its names, since replies carry the first."""
        model = self._by_name.get(name)
        names = model.settings.model_names if model else ()
        aliases = [each for each in names if self._by_name.get(each) is model] if name in names else [name]
        return any(map(tenant.may_use, aliases))


def name_origin(service: Service) -> str:
    """Tells a model from one that another server has under the same name. An adapter's is its base's."""
    settings = (service.base if isinstance(service, AdaptedService) else service).settings
    names = dict.fromkeys([settings.model_names[0], settings.model])
    return " ".join(names) + " (simulated)" * (settings.engine == "simulated")


def _may_do(model: Service | FailedModel, task: Task) -> bool:
    """The files of a model that failed may not have been read."""
    if isinstance(model, FailedModel):
        return model.settings.task == task or (model.settings.task == "auto" and task == "generate")
    return model.model.task == task
