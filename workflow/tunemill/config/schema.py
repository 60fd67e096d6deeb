"""The config's JSON Schema, written from the typed models."""

import json
from typing import Any

from tunemill.config.root import Config
from tunemill.config.sweep import Point

SCHEMA_FILE = "config.schema.json"


def schema_text() -> str:
    schema = Config.model_json_schema()
    # The validators also take a plain string for a model or a quality, and one item for a list.
    model = {"anyOf": [{"type": "string"}, schema["properties"]["models"]["items"]]}
    schema["properties"]["models"]["items"] = model
    schema["$defs"]["ModelSpec"]["properties"]["quality"]["anyOf"].append({"type": "string"})
    swept = [("TargetConfig", "threads"), *(("ModelSpec", key) for key in Point.model_fields)]
    for name, key in swept:
        field = schema["$defs"][name]["properties"][key]
        one = (
            field.pop("anyOf")
            if "anyOf" in field
            else [{x: field.pop(x) for x in ("type", "enum")}]
        )
        field["anyOf"] = [*one, {"type": "array", "items": one[0], "minItems": 1}]
    for section in (schema, *schema["$defs"].values()):
        for field in section.get("properties", {}).values():
            _allow_one_item(field)
    schema["$schema"] = "https://json-schema.org/draft/2020-12/schema"
    return json.dumps(schema, indent=1) + "\n"


def _allow_one_item(field: dict[str, Any]) -> None:
    if field.get("type") == "array" and "enum" not in field["items"]:
        field["anyOf"] = [{"type": field.pop("type"), "items": field["items"]}]
        field["anyOf"].append(field.pop("items"))
    elif isinstance(values := field.get("additionalProperties"), dict):
        _allow_one_item(values)
