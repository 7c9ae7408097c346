"""What the server is to be right now. The manager publishes it, and every ingress replica follows it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from stopline.app.graph.settings import Settings
from stopline.app.ingress.connect import Subgraph
from stopline.app.ingress.service import FailedModel
from stopline.deployments.messages.config import LoraConfig


@dataclass(frozen=True)
class Revision:
    """One set of deployments that serves a model. While the model rolls it has two."""

    asked: Settings  # as the operator gave them, before anything was settled
    subgraph: Subgraph
    share: int = 1  # of the model's new requests, against its other revision
    held_at: int | None = None  # groups, while a rollout chooses that in the scaler's place
    successor: str | None = None  # the revision whose groups also take its calls, and so its answers

    @property
    def id(self) -> str:
        return self.subgraph.engine.deployment_name

    @property
    def settings(self) -> Settings:
        return self.subgraph.settings

    def can_continue(self, other: "Revision") -> bool:
        """Whether its groups would go on with any of the other's answers just as that one's own would."""
        is_same_model = self.subgraph.info == other.subgraph.info
        return is_same_model and self.settings.part(LoraConfig) == other.settings.part(LoraConfig)


Model = Revision | FailedModel


def name_of(model: Model) -> str:
    return model.settings.model_names[0]


def asked_of(model: Model) -> Settings:
    return model.asked if isinstance(model, Revision) else model.settings


@dataclass(frozen=True)
class FleetState:
    build: str  # differs for each graph that is built, so that a redeploy starts afresh
    deployed: Settings  # the graph's own arguments
    settings: Settings
    models: tuple[Model, ...]
    unlisted: tuple[Revision, ...] = ()  # on their way in or out
    retired: tuple[str, ...] = ()  # deployments of the graph itself, which only a deploy could delete
    user_config: Mapping[str, Any] = field(default_factory=dict)  # the last that was taken up
    version: int = 1

    @classmethod
    def first(cls, build: str, settings: Settings, models: Sequence[Subgraph | FailedModel]) -> "FleetState":
        entries = zip(settings.entries(), models, strict=True)
        listed = [Revision(asked, each) if isinstance(each, Subgraph) else each for asked, each in entries]
        return cls(build, settings, settings, tuple(listed))

    @property
    def revisions(self) -> dict[str, Revision]:
        return {each.id: each for each in (*self.models, *self.unlisted) if isinstance(each, Revision)}

    def find(self, name: str) -> Model | None:
        """By the name that replies carry."""
        return next((each for each in self.models if name_of(each) == name), None)

    def changing(self, revision_id: str, **changes: Any) -> "FleetState":
        def change(model: Any) -> Any:
            is_it = isinstance(model, Revision) and model.id == revision_id
            return replace(model, **changes) if is_it else model

        return replace(
            self, models=tuple(map(change, self.models)), unlisted=tuple(map(change, self.unlisted))
        )

    def listing(self, name: str, model: Model | None) -> "FleetState":
        """With `model` in the place of the one of that name, which becomes unlisted."""
        old, listed = self.find(name), {name_of(each): each for each in self.models}
        if model is None:
            del listed[name]
        else:
            listed[name] = model
        unlisted = [each for each in self.unlisted if each is not model]
        unlisted += [old] if isinstance(old, Revision) else []
        return replace(self, models=tuple(listed.values()), unlisted=tuple(unlisted))
