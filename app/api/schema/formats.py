"""Structured output, under OpenAI's names and vLLM's."""

from typing import Any, ClassVar, Literal

from pydantic import Field

from stopline.app.api.http.body import parse_embedded
from stopline.app.api.schema.validation import Body, Items, NeutralValues
from stopline.deployments.messages import OutputFormat
from stopline.deployments.messages.config import Limits
from stopline.deployments.messages.errors import RequestError
from stopline.deployments.messages.notices import warn

Formats = dict[str, OutputFormat]  # by the field that asks for each


class JsonSchema(Body):
    schema_: dict[str, Any] | None = Field(None, alias="schema")

    bookkeeping = frozenset({"name", "description", "strict"})  # a schema is always enforced


class ResponseFormat(JsonSchema):
    """Chat nests the schema in `json_schema`; the Responses API and Anthropic's give it beside `type`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def read(self, field: str) -> OutputFormat | None:
        schema = (self.json_schema or self).schema_
        if self.type == "text":
            if schema is not None:
                warn(f"{field} has the type 'text', so its schema is not used")
            return None
        if schema is not None:
            return OutputFormat("json_schema", schema)
        if self.type == "json_schema":
            raise RequestError(f"{field} has the type 'json_schema' but no schema", field)
        return OutputFormat("json_object")


class TextOptions(Body):
    format: ResponseFormat | None = None

    bookkeeping = frozenset({"verbosity"})


class StructuredOutputs(Body):
    json_: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: str = ""
    choice: Items[str] = Field(default_factory=list)
    grammar: str = ""

    bookkeeping = frozenset({"disable_fallback"})
    unsupported: ClassVar[NeutralValues] = {
        "structural_tag": (),
        "whitespace_pattern": (),
        "disable_any_whitespace": (False,),
        "disable_additional_properties": (False,),
    }

    def formats(self, prefix: str, limits: Limits) -> Formats:
        schema = self.json_
        if isinstance(schema, str):
            schema = parse_embedded(schema, f"{prefix}json", limits) if schema else None
        asked = {
            "json": schema is not None and OutputFormat("json_schema", schema),
            "json_object": self.json_object and OutputFormat("json_object"),
            "regex": self.regex and OutputFormat("regex", self.regex),
            "choice": self.choice and OutputFormat("choice", self.choice),
            "grammar": self.grammar and OutputFormat("grammar", self.grammar),
        }
        return {prefix + name: value for name, value in asked.items() if isinstance(value, OutputFormat)}


def read_formats(fields: dict[str, ResponseFormat | None]) -> Formats:
    return {field: asked for field, each in fields.items() if each and (asked := each.read(field))}


def only_format(formats: Formats) -> OutputFormat | None:
    if len(formats) > 1:
        raise RequestError(f"send only one of {' and '.join(formats)}", next(iter(formats)))
    return next(iter(formats.values()), None)
