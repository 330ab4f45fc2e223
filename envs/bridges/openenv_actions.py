"""The format of a player's reply, derived from the action schema of an OpenEnv server."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from tiltyard.envs.request_types import MAX_CHOICES, Schema, to_json

# JSON Schema keywords that do not constrain a value.
ANNOTATION_KEYWORDS = {"title", "description", "default", "examples"}


@dataclass(frozen=True)
class ActionFormat:
    schema: Schema
    text_field: str | None = None
    """The action's only field, if that is a string. The reply is then its value, not JSON."""
    choices: tuple[str, ...] | None = None

    @property
    def instruction(self) -> str:
        if self.text_field is None:
            return f"Reply with one action, as JSON that fits this schema: {to_json(self.schema)}"
        return f"Reply with one of: {', '.join(self.choices)}." if self.choices else ""

    @property
    def restriction(self) -> dict[str, Any]:
        """Keyword arguments for `Table.ask`."""
        return {"choices": self.choices} if self.text_field else {"schema": self.schema}

    def parse_reply(self, text: str) -> Any:
        """Return the action that the reply `text` denotes."""
        return {self.text_field: text} if self.text_field else from_json(text)

    def parse_choice(self, text: str) -> Any:
        """Return the action for `text`: a complete action, or its only required field's value."""
        fields = self.schema.get("properties", {})
        required_names = self.schema.get("required") or list(fields)
        if self.text_field or len(required_names) != 1 or text.lstrip().startswith("{"):
            return self.parse_reply(text)
        is_text = fields.get(required_names[0], {}).get("type") == "string"
        return {required_names[0]: text if is_text else from_json(text)}


def build_action_format(action_schema: Schema) -> ActionFormat:
    """The format omits `metadata`, which every action has and which would accept arbitrary text."""
    fields = {
        name: field
        for name, field in action_schema.get("properties", {}).items()
        if name != "metadata"
    }
    schema = action_schema | {"properties": fields}
    if len(fields) != 1:
        return ActionFormat(schema)
    [(name, field)] = fields.items()
    field = schema.get("$defs", {}).get(field.get("$ref", "").rpartition("/")[2], field)
    if field.get("type") == "string" and field.keys() <= {"type", *ANNOTATION_KEYWORDS}:
        return ActionFormat(schema, name)
    if field.get("type") == "string" and 0 < len(field.get("enum", ())) <= MAX_CHOICES:
        return ActionFormat(schema, name, tuple(field["enum"]))
    return ActionFormat(schema)


def is_tool_call_schema(action_schema: Schema) -> bool:
    return bool(action_schema.get("properties", {}).get("type", {}).get("const") == "call_tool")


def build_tool_call_format(tools: Sequence[Mapping[str, Any]]) -> ActionFormat:
    """Return the format of one call to any of the MCP `tools`."""
    call_schemas: list[Schema] = []
    definitions: dict[str, Schema] = {}
    for tool in tools:
        input_schema = dict(tool["input_schema"])
        definitions |= input_schema.pop("$defs", {})
        fields = {
            "type": {"const": "call_tool"},
            "tool_name": {"const": tool["name"]},
            "arguments": input_schema,
        }
        keywords = {"properties": fields, "required": list(fields), "additionalProperties": False}
        call_schemas.append({"description": tool["description"], "type": "object", **keywords})
    return ActionFormat({"anyOf": call_schemas} | ({"$defs": definitions} if definitions else {}))
