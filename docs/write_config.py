"""Writes the config's page and its JSON Schema beside this file. `make docs` runs it."""

import json
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from tunemill.config.base import Section, field_docstrings, types_in
from tunemill.config.root import Config
from tunemill.config.schema import SCHEMA_FILE, schema_text

PAGE_FILE = "config.md"

_INTRODUCTION = """\
# The config

<!-- Written by `make docs` from workflow/tunemill/config/. Edit the fields there. -->

A run reads `config.yaml` in its working directory, or the files given with `--configfile` in its
place. `--config mode=eval 'tuning={minutes: 5}'` overrides single keys. Only `models` is required.
Editors complete and check the file through [config.schema.json](config.schema.json).
"""

_ITEM_MARKS: dict[object, str] = {list: "[]", dict: ".NAME"}


def page_text() -> str:
    return "\n".join([_INTRODUCTION, *_describe(Config, prefix="")])


def _describe(section: type[Section], prefix: str) -> list[str]:
    heading = f"`{prefix.rstrip('.')}`" if prefix else "Top level"
    lines = [f"## {heading}", "", _prose(section.__doc__), ""]
    lines += ["| Key | Default | Meaning |", "| --- | --- | --- |"]
    below, docstrings = [], field_docstrings(section)
    for name, field in section.model_fields.items():
        inner = _inner_section(field.annotation)
        meaning = _prose(docstrings[name]) + _choices(field)
        lines.append(f"| `{name}` | {'' if inner else _default(field)} | {meaning} |")
        if inner:
            item = _ITEM_MARKS.get(get_origin(field.annotation), "")
            below += _describe(inner, f"{prefix}{name}{item}.")
    return [*lines, "", *below]


def _inner_section(annotation: Any) -> type[Section] | None:
    classes = (part for part in types_in(annotation) if isinstance(part, type))
    return next((part for part in classes if issubclass(part, Section)), None)


def _choices(field: FieldInfo) -> str:
    literals = [part for part in types_in(field.annotation) if get_origin(part) is Literal]
    choices = [f"`{choice}`" for literal in literals for choice in get_args(literal)]
    return f" Choices: {', '.join(choices)}." if choices else ""


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = to_jsonable_python(field.get_default(call_default_factory=True))
    if value is None or value in ([], {}):
        return ""
    return "`" + json.dumps(value).replace('"', "") + "`"


def _prose(text: str | None) -> str:
    return " ".join((text or "").split()).replace("|", "\\|")


if __name__ == "__main__":
    Path(__file__).with_name(SCHEMA_FILE).write_text(schema_text())
    Path(__file__).with_name(PAGE_FILE).write_text(page_text())
