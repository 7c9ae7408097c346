"""The file of named API keys. No error quotes it, since any word in it may be a secret."""

import json
import re
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from stopline.app.api.http.placeholders import PLACEHOLDER_ADVICE, is_placeholder
from stopline.deployments.messages.errors import StartupError

_NAME = re.compile(r"\w[\w .@:/+-]{0,63}")
_COMMENT = re.compile(r"(?<![\w+/=-])(?:(?:#|//|;)[^\r\n]*|/\*.*?(?:\*/|\Z))", re.DOTALL)
_WORD = re.compile(r"""[^\s"',\[\]{}]+""")
_HINTS = {
    r"\A(?=[\s\S]*^ *\t)(?=[\s\S]*^ )": "it is indented with both tabs and spaces",
    r"(^|\s)/[/*]": "a comment must begin with #",
    r"^```": "remove the Markdown fence",
}
_UNREADABLE = (yaml.YAMLError, UnicodeDecodeError, RecursionError)


def _check_secret(key: str) -> str:
    if is_placeholder(key):
        raise ValueError(PLACEHOLDER_ADVICE)
    if re.search(r"[\s\u2018-\u201f]|,$", key) or not key.isprintable():
        raise ValueError("it has a space, a curly quote, a last comma or an invisible character")
    return key


_AsList = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
_Text = Annotated[str, Field(min_length=1)]


class Tenant(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True)

    name: str
    key: Annotated[list[Annotated[_Text, AfterValidator(_check_secret)]], _AsList, Field(repr=False)]
    models: Annotated[list[_Text], _AsList] = ["*"]
    max_concurrent_requests: int | None = Field(None, ge=1)
    tokens_per_minute: int | None = Field(None, ge=1, lt=2**63)
    admin: bool = False

    @property
    def sees_all_models(self) -> bool:
        return "*" in self.models

    def may_use(self, model: str) -> bool:
        return any(model == each or fnmatchcase(model, each) for each in self.models)


_FIELDS = list(Tenant.model_fields)[1:]


class _WrongEntry(Exception):
    def __init__(self, node: yaml.Node, reason: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {reason}")


def read_tenants(path: Path) -> list[Tenant]:
    """Raises `StartupError` with the line at fault."""
    try:
        text = _read_text(path)
        return _parse(yaml.compose(_with_spaces(text), yaml.SafeLoader))
    except OSError as error:
        reason = str(error.strerror)
    except yaml.MarkedYAMLError as error:
        reason = f"line {error.problem_mark.line + 1 if error.problem_mark else 1}: this is not YAML"
        reason += "".join(f"; {hint}" for sign, hint in _HINTS.items() if re.search(sign, text, re.MULTILINE))
    except _UNREADABLE:
        reason = "this is not text in UTF-8 or UTF-16, or is nested without end"
    except _WrongEntry as error:
        reason = str(error)
    raise StartupError(f"api_keys_file {path}: {reason}")


def find_keys(path: Path) -> set[str]:
    """What may be a key in a wrong file: what stands in a key's place, or any word if there are no places."""
    try:
        text = _COMMENT.sub("", _with_spaces(_read_text(path)))
    except (OSError, UnicodeDecodeError):
        return set()
    with suppress(*_UNREADABLE):
        if isinstance(entries := yaml.load(text, yaml.BaseLoader), dict):
            fields = (each.get("key") if isinstance(each, dict) else each for each in entries.values())
            keys = (key for field in fields for key in (field if isinstance(field, list) else [field]))
            return {key.strip() for key in keys if isinstance(key, str)}
    return set(_WORD.findall(text))


def _read_text(path: Path) -> str:
    data = path.read_bytes()
    return data.decode(json.detect_encoding(data))


def _with_spaces(text: str) -> str:
    """YAML takes no tab or no-break space where JSON and people put them."""
    return text.expandtabs(4).replace("\xa0", " ")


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
    if name.value in ("models", "max_concurrent_requests", "tokens_per_minute"):  # or its value is a key
        raise _WrongEntry(name, f"indent {name.value} under the name that it is for")
    fields = _as_written(entry) if isinstance(entry, yaml.MappingNode) else {"key": _as_written(entry)}
    if not fields.keys() <= set(_FIELDS):
        raise _WrongEntry(name, f"an entry's fields are {', '.join(_FIELDS)}")
    try:
        return Tenant(name=name.value, **fields)
    except ValidationError as error:
        problem = error.errors()[0]
        reason = problem["msg"].removeprefix("Value error, ")
        raise _WrongEntry(name, f"{problem['loc'][0]}: {reason}") from None


def _as_written(node: yaml.Node) -> Any:
    """Scalars stay text, where YAML would make a number of the key `0123`."""
    if not node.tag.startswith("tag:yaml.org,2002:"):  # as in `!env KEY`
        raise _WrongEntry(node, PLACEHOLDER_ADVICE)
    if isinstance(node, yaml.MappingNode):
        if not all(isinstance(name, yaml.ScalarNode) for name, _ in node.value):  # as in `{{ key }}`
            raise _WrongEntry(node, PLACEHOLDER_ADVICE)
        fields = {name.value: _as_written(value) for name, value in node.value}
        if len(fields) < len(node.value):
            raise _WrongEntry(node, "this entry has a field twice")
        return fields
    if isinstance(node, yaml.SequenceNode):
        return [_as_written(item) for item in node.value]
    return None if node.tag.endswith(":null") else node.value
