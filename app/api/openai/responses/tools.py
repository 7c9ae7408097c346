"""The kinds of tool that the Responses API has."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import Field

from stopline.app.api.openai.conversation import HostedTool
from stopline.app.api.openai.tools import FreeForm, Function, Toolbox, ToolMode, leave_out_hosted
from stopline.app.api.schema.validation import ByType, Strict, Tools

SEARCH = "tool_search"


class FunctionTool(Function):
    type: Literal["function"]


class CustomTool(FreeForm):
    type: Literal["custom"]


class Namespace(Strict):
    type: Literal["namespace"]
    name: str = Field(min_length=1, max_length=256)
    description: str = ""
    tools: Tools[Annotated[FunctionTool | CustomTool | HostedTool, ByType(default="function")]]


class ToolSearch(Strict):
    """Run by the client, it is a function whose result is more tools."""

    type: Literal["tool_search"]
    execution: str = "server"
    description: str | None = None
    parameters: dict[str, Any] | None = None


Tool = Annotated[FunctionTool | CustomTool | Namespace | ToolSearch | HostedTool, ByType()]


def add_tools(toolbox: Toolbox, tools: Iterable[Tool], namespace: str | None = None) -> None:
    for tool in tools:
        if isinstance(tool, FunctionTool):
            toolbox.add(tool, namespace)
        elif isinstance(tool, CustomTool):
            toolbox.add(tool.as_function(), namespace, "custom")
        elif isinstance(tool, Namespace):
            add_tools(toolbox, _introduced(tool), tool.name)
        elif isinstance(tool, ToolSearch) and tool.execution == "client":
            search = Function(name=SEARCH, description=tool.description, parameters=tool.parameters)
            toolbox.add(search, kind="tool_search")
        else:
            leave_out_hosted(tool.type)


def _introduced(namespace: Namespace) -> list[Tool]:
    """Templates have no place for a namespace's description, so its first tool carries it."""
    tools: list[Tool] = list(namespace.tools)
    if namespace.description and tools and isinstance(first := tools[0], FunctionTool | CustomTool):
        description = f"{first.description or ''}\n\nOn all {namespace.name} tools: {namespace.description}"
        tools[0] = first.model_copy(update={"description": description.lstrip()})
    return tools


class NamedTool(Strict):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class AllowedTools(Strict):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Tools[Annotated[NamedTool | HostedTool, ByType()]]


ToolChoice = ToolMode | Annotated[NamedTool | AllowedTools, ByType()]


def choice_fields(toolbox: Toolbox, choice: ToolChoice) -> dict[str, Any]:
    if isinstance(choice, str):
        return toolbox.prompt_fields(choice)
    if isinstance(choice, NamedTool):
        return toolbox.prompt_fields("required", forced=toolbox.name_of(choice.name, choice.namespace))
    names = [
        toolbox.name_of(each.name, each.namespace) for each in choice.tools if isinstance(each, NamedTool)
    ]
    return toolbox.prompt_fields(choice.mode, allowed=names)
