"""Reads the file that `stopline serve --config` and `stopline apply` take: settings, in YAML or JSON."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from stopline.app.graph.settings import Settings
from stopline.app.graph.vllm_names import ALIASES, DTYPES
from stopline.deployments.messages.errors import StartupError

MAX_BYTES = 2**20
ADDRESS_KEYS = ("host", "port", "grpc_port")


class ConfigFile(NamedTuple):
    settings: dict[str, Any]
    addresses: dict[str, Any]


class _Loader(yaml.SafeLoader):
    """Refuses a key that is given twice, and reads a date as text."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value} is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)  # a revision, say


def read_config(path: str) -> ConfigFile:
    """Raises `StartupError`. `Settings` judges the values."""
    try:
        content = _parse(path)
        if not content:  # applied, it would replace every model with the default one
            raise StartupError("it holds no settings")
        if not isinstance(content, dict):
            raise StartupError("write a line 'setting: value' for each setting")
        if "applications" in content:
            raise StartupError("this is a config for Ray's `serve deploy`; give only what is under its args")
        settings = _name_plainly(content)
        if isinstance(models := settings.get("models"), list):
            settings["models"] = [_name_plainly(each) if isinstance(each, dict) else each for each in models]
        addresses = {name: settings.pop(name) for name in ADDRESS_KEYS if name in settings}
        for name, value in addresses.items():
            if name != "host" and not (str(value).isdecimal() and 0 < int(value) < 2**16):
                raise StartupError(f"{name}: {value!r} is not a port from 1 to 65535")
            addresses[name] = str(value) if name == "host" else int(value)
    except StartupError as error:
        raise StartupError(f"{path}: {error}") from None
    return ConfigFile(settings, addresses)


def _parse(path: str) -> Any:
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise StartupError(f"it is larger than {MAX_BYTES} bytes")
        text = data.decode(json.detect_encoding(data))
        try:
            content = yaml.load(text, _Loader)
        except yaml.scanner.ScannerError:
            if not text.lstrip().startswith("{"):
                raise
            content = yaml.load(text.replace("\t", " "), _Loader)  # JSON, indented with tabs
        size = 0
        for part in json.JSONEncoder().iterencode(content):  # aliases can make a small file huge
            if (size := size + len(part)) > 8 * MAX_BYTES:
                raise StartupError("its aliases make it too large")
        return content
    except OSError as error:
        raise StartupError(str(error.strerror)) from None
    except yaml.MarkedYAMLError as error:
        raise StartupError(
            f"line {error.problem_mark.line + 1 if error.problem_mark else 1}: {error.problem}"
        ) from None
    except (yaml.YAMLError, UnicodeDecodeError):
        raise StartupError("it is not text in UTF-8 or UTF-16") from None
    except (RecursionError, TypeError, ValueError):
        raise StartupError(
            "it is nested without end, or holds something that is not text, a number or a list"
        ) from None


def _name_plainly(entry: dict[Any, Any]) -> dict[str, Any]:
    """Keys may be spelt as the flags are, vLLM's included."""
    named: dict[str, Any] = {}
    for key, value in entry.items():
        name = str(key).lstrip("-").replace("-", "_")
        name = name if name in Settings.model_fields else ALIASES.get(name, name)
        if name in named:
            raise StartupError(f"{name} is given twice")
        named[name] = DTYPES.get(value, value) if name == "dtype" and isinstance(value, str) else value
    return named
