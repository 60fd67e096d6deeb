"""From files and overrides to a `Config`, or to one line that says what is wrong."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from tunemill.config.base import suggest
from tunemill.config.root import Config
from tunemill.config.yaml_file import read_mapping
from tunemill.errors import TunemillError
from tunemill.support.text import one_line


def load_config(*files: Path, overrides: Mapping[str, Any] | None = None) -> Config:
    return check_config(read_settings(*files, overrides=overrides))


def read_settings(*files: Path, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Later files win over earlier ones, and overrides over both. Lists are replaced whole."""
    given: dict[str, Any] = {}
    for file in files:
        given = _merged(given, read_mapping(file))
    return _merged(given, overrides or {})


def check_config(settings: dict[str, Any]) -> Config:
    try:
        return Config.model_validate(settings)
    except ValidationError as error:
        raise TunemillError(f"config: {one_line(_describe(error.errors()[0]))}") from None


def _merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in changes.items():
        both_mappings = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = _merged(result[key], value) if both_mappings else value
    return result


def _describe(error: ErrorDetails) -> str:
    key, given, context = _dotted(error["loc"]), error["input"], error.get("ctx", {})
    if error["type"] == "missing":
        return f"{key} is missing; add it"
    if error["type"] == "value_error":
        problem = str(context["error"])
    elif error["type"] == "literal_error":
        choices = re.findall(r"'([^']*)'", context["expected"])
        problem = f"{one_line(repr(given), 60)} is not a choice; {suggest(str(given), choices)}"
    else:
        problem = f"expected {_expectation(error)}, not {one_line(repr(given), 60)}"
        if error["type"] in ("string_type", "path_type") and isinstance(given, int | float):
            problem += "; put it in quotes"
    return f"{key}: {problem}" if key else problem


def _expectation(error: ErrorDetails) -> str:
    in_yaml_words = {
        "model_type": "a mapping of keys",
        "dict_type": "a mapping of keys",
        "tuple_type": "a list",
        "path_type": "a path",
    }
    wording = error["msg"].removeprefix("Input should be ").split(", unable to")[0]
    return in_yaml_words.get(error["type"], wording)


def _dotted(location: Sequence[int | str]) -> str:
    """`models[0].name`, without the branches of unions that pydantic lists among the keys."""
    parts = [
        f"[{part}]" if isinstance(part, int) else f".{part}"
        for part in location
        if not re.search(r"\[|^(str|int|float|bool|constrained-\w+)$", str(part))
    ]
    return "".join(parts).removeprefix(".")
