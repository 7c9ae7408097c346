"""The kinds of tool that the Responses API has."""

from typing import Annotated, Any, Literal

from pydantic import Field

from stopline.app.api.chat.tools import ClientTool, FreeForm, Function, HostedTool, Toolbox, ToolMode
from stopline.app.api.schema.validation import ByType, Strict, Tools


class FunctionTool(Function):
    type: Literal["function"]


class CustomTool(FreeForm):
    type: Literal["custom"]


class Namespace(Strict):
    type: Literal["namespace"]
    name: str = Field(min_length=1, max_length=256)
    description: str = ""
    tools: Tools[Annotated[FunctionTool | CustomTool | HostedTool, ByType(default="function")]]

    def offered(self) -> list[ClientTool]:
        """Templates have no place for a namespace's description, so its first tool carries it."""
        tools = [tool._replace(namespace=self.name) for each in self.tools for tool in each.offered()]
        if self.description and tools:
            description = f"{tools[0].description or ''}\n\nOn all {self.name} tools: {self.description}"
            tools[0] = tools[0]._replace(description=description.lstrip())
        return tools


class ToolSearch(Strict):
    """Run by the client, it is a function whose result is more tools."""

    type: Literal["tool_search"]
    execution: str = "server"
    description: str | None = None
    parameters: dict[str, Any] | None = None

    def offered(self) -> list[ClientTool]:
        if self.execution != "client":
            return HostedTool(type=self.type).offered()
        return [ClientTool(self.type, self.description, self.parameters, kind=self.type)]


Tool = Annotated[FunctionTool | CustomTool | Namespace | ToolSearch | HostedTool, ByType()]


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
