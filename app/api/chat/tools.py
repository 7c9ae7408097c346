"""A request's tools as the plain functions that a model knows, and its calls as the client's tools again."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, Protocol

from msgspec.structs import replace
from pydantic import Field

from stopline.app.api.chat.free_form import KEY, TextArgument
from stopline.app.api.http.body import parse_embedded
from stopline.app.api.schema.validation import Strict
from stopline.deployments.messages import ToolCallDelta
from stopline.deployments.messages.config import Limits
from stopline.deployments.messages.errors import RequestError
from stopline.deployments.messages.notices import warn

ToolMode = Literal["auto", "none", "required"]
ToolKind = Literal["function", "custom", "tool_search"]

_OFFERED_UNASKED = ("web_search", "tool_search", "image_generation", "local_shell", "advisor")


class ClientTool(NamedTuple):
    """A tool as its client knows it, with the function that stands for it before the model."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    kind: ToolKind = "function"
    namespace: str | None = None

    def for_template(self, name: str) -> dict[str, Any]:
        fields = {
            "description": self.description,
            "parameters": self.parameters,
            "strict": self.strict or None,
        }
        given = {key: value for key, value in fields.items() if value is not None}
        return {"type": "function", "function": {"name": name, **given}}


class ToolDefinition(Protocol):
    """An entry of any API's `tools`."""

    def offered(self) -> list[ClientTool]: ...


class Function(Strict):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def offered(self) -> list[ClientTool]:
        return [ClientTool(self.name, self.description, self.parameters, self.strict)]


class TextFormat(Strict):
    """Chat nests the last two in `grammar`."""

    type: str = "text"
    grammar: "TextFormat | None" = None
    syntax: str = "lark"
    definition: str = ""


class FreeForm(Strict):
    """A tool that takes one text."""

    name: str = Field(min_length=1)
    description: str | None = None
    format: TextFormat | None = None

    def offered(self) -> list[ClientTool]:
        text = {"type": "string", "description": "The tool's whole input, as plain text."}
        grammar = self.format and (self.format.grammar or self.format)
        if grammar and grammar.definition and grammar.syntax == "regex":
            text["pattern"] = f"^(?:{grammar.definition})$"
        elif grammar and grammar.definition:
            text["description"] += f" It must follow this grammar:\n{grammar.definition}"
            warn(f"the grammar of the tool {self.name[:64]!r} is shown to the model, but not enforced")
        schema = {
            "type": "object",
            "properties": {KEY: text},
            "required": [KEY],
            "additionalProperties": False,
        }
        return [ClientTool(self.name, self.description, schema, "pattern" in text, "custom")]


class HostedTool(Strict, extra="allow"):
    """A tool that its provider would run."""

    type: str
    name: str = ""

    def offered(self) -> list[ClientTool]:
        """Agents offer some such tools unasked. Any other is one that the answer was meant to rest on."""
        kind = self.type[:64]
        if not kind.startswith(_OFFERED_UNASKED):
            message = f"tools has a tool of the type {kind!r}, which is not supported: offer a function"
            raise RequestError(message, "tools")
        warn(f"the tool {kind!r} is left out, since this server hosts no tools")
        return []


class Toolbox:
    """A request's tools by the names that the model sees. A later tool of a name replaces the earlier."""

    def __init__(self, definitions: Iterable[ToolDefinition]) -> None:
        self._tools: dict[str, ClientTool] = {}
        self._names: dict[tuple[str, str | None], str] = {}
        for tool in (tool for definition in definitions for tool in definition.offered()):
            name, key = self.name_of(tool.name, tool.namespace), (tool.name, tool.namespace)
            if name in self._tools and key not in self._names:
                name = f"{name}_{len(self._tools)}"
            self._tools[name], self._names[key] = tool, name

    def name_of(self, name: str, namespace: str | None = None) -> str:
        """What the model calls the tool, even one that is not offered."""
        joined = f"{namespace.rstrip('_')}__{name}" if namespace else name
        return self._names.get((name, namespace), joined)

    def find(self, name: str) -> ClientTool:
        """The tool that the model means, which may have left the namespace out."""
        if tool := self._tools.get(name):
            return tool
        namesakes = [tool for tool in self._tools.values() if tool.name == name]
        return namesakes[0] if len(namesakes) == 1 else ClientTool(name)

    def prompt_fields(
        self, mode: ToolMode, *, forced: str | None = None, allowed: list[str] | None = None
    ) -> dict[str, Any]:
        """The fields of a `ChatPrompt` that say which tools there are, and which may be called."""
        forced = None if forced is None else self._chosen(forced)
        kept = self._tools if allowed is None else {self._chosen(name) for name in set(allowed)}
        tools = [tool.for_template(name) for name, tool in self._tools.items() if name in kept]
        if mode == "required" and not tools:
            raise RequestError("tool_choice requires a call, but there are no tools", "tool_choice")
        return {"tools": tools, "tool_choice": mode, "forced_tool": forced}

    def _chosen(self, name: str) -> str:
        tool = self.find(name)
        if (offered := self.name_of(tool.name, tool.namespace)) not in self._tools:
            raise RequestError(f"tool_choice names {name[:64]!r}, which is not in tools", "tool_choice")
        return offered


class CallUnwrapper:
    """Follows one answer's calls, and gives a free-form tool its text in place of JSON."""

    def __init__(self, toolbox: Toolbox) -> None:
        self._toolbox = toolbox
        self._texts: dict[int, TextArgument] = {}

    def is_free_form(self, call: ToolCallDelta) -> bool:
        return call.index in self._texts

    def unwrap(self, calls: Iterable[ToolCallDelta]) -> list[ToolCallDelta]:
        unwrapped = []
        for call in calls:
            if call.name is not None and self._toolbox.find(call.name).kind == "custom":
                self._texts[call.index] = TextArgument()
            text = self._texts.get(call.index)
            unwrapped.append(replace(call, arguments=text.feed(call.arguments)) if text else call)
        return unwrapped


def template_call(call_id: str, name: str, arguments: dict[str, Any] | str) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def parse_arguments(arguments: str | dict[str, Any], limits: Limits) -> dict[str, Any] | str:
    """Those of a call that was malformed or cut off stay text, so that the model sees its mistake."""
    if not isinstance(arguments, str):
        return arguments
    try:
        return parse_embedded(arguments.strip() or "{}", "arguments", limits)
    except RequestError:
        return arguments
