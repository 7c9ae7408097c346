"""The file of named API keys. No error quotes it, since any word in it may be a secret."""

import re
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints, ValidationError

from stopline.deployments.errors import StartupError

_NAME = re.compile(r"\w[\w .@:/+-]{0,63}")
_Secret = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class Tenant(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str
    key: Annotated[
        list[_Secret], BeforeValidator(lambda key: [key] if isinstance(key, str) else key), Field(repr=False)
    ]
    max_concurrent_requests: int | None = Field(None, ge=1)
    tokens_per_minute: int | None = Field(None, ge=1, lt=2**63)
    admin: bool = False


class _WrongEntry(Exception):
    def __init__(self, node: yaml.Node, reason: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {reason}")


def read_tenants(path: Path) -> list[Tenant]:
    """Raises `StartupError` with the line at fault."""
    try:
        return _parse(yaml.compose(path.read_text("utf-8-sig"), yaml.SafeLoader))
    except OSError as error:
        reason = str(error.strerror)
    except yaml.MarkedYAMLError as error:
        reason = f"line {error.problem_mark.line + 1 if error.problem_mark else 1}: this is not YAML"
    except (yaml.YAMLError, UnicodeDecodeError, RecursionError):
        reason = "this is not YAML in UTF-8"
    except _WrongEntry as error:
        reason = str(error)
    raise StartupError(f"api_keys_file {path}: {reason}")


def _parse(root: yaml.Node | None) -> list[Tenant]:
    if root is None:
        return []
    if not isinstance(root, yaml.MappingNode):
        raise _WrongEntry(root, "write a line 'NAME: KEY' for each key")
    tenants: dict[str, Tenant] = {}
    secrets: set[str] = set()
    for name, entry in root.value:
        tenant = _parse_entry(name, entry)
        if tenant.name in tenants or not secrets.isdisjoint(tenant.key):
            raise _WrongEntry(name, "an earlier entry has the same name or the same key")
        tenants[tenant.name] = tenant
        secrets.update(tenant.key)
    return list(tenants.values())


def _parse_entry(name: yaml.Node, entry: yaml.Node) -> Tenant:
    if not (isinstance(name.value, str) and _NAME.fullmatch(name.value)):
        raise _WrongEntry(name, "a name is up to 64 letters, digits, spaces and _.@:/+-")
    fields = _as_written(entry) if isinstance(entry, yaml.MappingNode) else {"key": _as_written(entry)}
    try:
        return Tenant.model_validate({**fields, "name": name.value})
    except ValidationError as error:
        known = list(Tenant.model_fields)[1:]
        problem = error.errors()[0]
        if any(each["loc"][0] not in known for each in error.errors()):
            raise _WrongEntry(name, f"an entry's fields are {', '.join(known)}") from None
        raise _WrongEntry(name, f"{problem['loc'][0]}: {problem['msg']}") from None


def _as_written(node: yaml.Node) -> Any:
    """Scalars stay text, where YAML would make a number of the key `0123`."""
    if isinstance(node, yaml.MappingNode):
        return {str(name.value): _as_written(value) for name, value in node.value}
    if isinstance(node, yaml.SequenceNode):
        return [_as_written(item) for item in node.value]
    return None if node.tag.endswith(":null") else node.value
