"""The criteria that a request may choose by name, and the checking of their arguments."""

import inspect
import json
import logging
import pkgutil
from collections.abc import Callable, Mapping
from importlib.metadata import entry_points
from typing import Any, get_type_hints

from pydantic import BaseModel, ConfigDict, ValidationError, create_model

from stopline.deployments.messages.config import StopConfig
from stopline.deployments.messages.errors import RequestError, ServingError, StartupError
from stopline.deployments.stop.base import Criterion
from stopline.deployments.stop.deadline import Deadline
from stopline.deployments.stop.json_value import JsonValue
from stopline.deployments.stop.regex import PatternSet
from stopline.deployments.stop.repetition import Repetition

ENTRY_POINT_GROUP = "stopline.criteria"

logger = logging.getLogger(__name__)


def report_fault(name: str, error: Exception) -> ServingError:
    """Logs a criterion's bug, and gives the client an error that shows none of the operator's code."""
    logger.error("The stop criterion %r failed", name, exc_info=error)
    return ServingError("internal", f"The stop criterion {name!r} failed; see the server's log")


def _refuse(reason: str) -> RequestError:
    return RequestError(f"stop_criteria: {reason}", "stop_criteria")


def _narrow(value: Any) -> Any:
    """Clients write 3.0 for 3, and an integer also does wherever a float is wanted."""
    if isinstance(value, list):
        return [_narrow(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _model_arguments(criterion: type[Criterion]) -> type[BaseModel]:
    hints = get_type_hints(criterion.__init__, include_extras=True)
    parameters = inspect.signature(criterion).parameters.values()
    fields: dict[str, Any] = {
        each.name: (hints.get(each.name, Any), ... if each.default is each.empty else each.default)
        for each in parameters
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }
    is_open = any(each.kind is each.VAR_KEYWORD for each in parameters)
    config = ConfigDict(extra="allow" if is_open else "forbid", strict=True, allow_inf_nan=False)
    return create_model(criterion.__name__, __config__=config, **fields)


_BUILT_IN: dict[str, tuple[type[Criterion], type[BaseModel]]] = {
    name: (kind, _model_arguments(kind))
    for name, kind in (("json", JsonValue), ("repetition", Repetition), ("deadline", Deadline))
}


class Registry:
    def __init__(self, config: StopConfig) -> None:
        self._kinds = _BUILT_IN.copy()
        installed = {point.name: point.value for point in entry_points(group=ENTRY_POINT_GROUP)}
        for name, path in (installed | config.criteria).items():
            self._register(name, path)
        self._check_defaults(config)

    def _register(self, name: str, path: str) -> None:
        if name in _BUILT_IN:
            raise StartupError(f"The stop criterion {name!r} is built in; give {path} another name")
        try:
            kind = pkgutil.resolve_name(path)
            if not (isinstance(kind, type) and issubclass(kind, Criterion)):
                raise TypeError("it is not a subclass of stopline.Criterion")
            self._kinds[name] = kind, _model_arguments(kind)
        except Exception as error:
            reason = " ".join(str(error).split())
            raise StartupError(f"Cannot load the stop criterion {name!r} from {path}: {reason}") from error

    def _check_defaults(self, config: StopConfig) -> None:
        try:
            PatternSet([pattern for pattern in config.default_stop_regex if pattern])
            for choice in config.default_stop_criteria:
                self.resolve(choice)[1]()
        except ServingError as error:
            raise StartupError(f"A default stop is wrong. {error}") from error

    def resolve(self, choice: Mapping[str, Any]) -> tuple[str, Callable[[], Criterion]]:
        """The name of the criterion that a request chose, and what makes one for each answer."""
        name = choice.get("type")
        if not isinstance(name, str) or name not in self._kinds:
            raise _refuse(f"`type` must be one of {', '.join(sorted(self._kinds))}, not {name!r}")
        kind, model = self._kinds[name]
        given = {key: _narrow(value) for key, value in choice.items() if key != "type" and value is not None}
        try:
            # As JSON, so that a list may stand for a tuple or a set, and a string for an enum.
            arguments = dict(model.model_validate_json(json.dumps(given, default=repr)))
        except ValidationError as error:
            first = error.errors()[0]
            raise _refuse(f"{'.'.join(map(str, (name, *first['loc'])))}: {first['msg']}") from None

        def make() -> Criterion:
            try:
                return kind(**arguments)
            except ValueError as error:
                raise _refuse(f"{name}: {error}") from None
            except Exception as error:
                raise report_fault(name, error) from error

        return name, make


def check_config(config: StopConfig) -> None:
    """Raises `StartupError` for a criterion that cannot be loaded or a default that would be refused."""
    Registry(config)
