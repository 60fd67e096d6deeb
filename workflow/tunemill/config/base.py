"""What all parts of the config share."""

import ast
import difflib
import inspect
import itertools
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    ValidationInfo,
    field_validator,
    model_validator,
)

MAX_NAME_BYTES = 120
MAX_COMPONENT_BYTES = 255
MAX_FOLDER_BYTES = 2048
"""Half of Linux's limit on a path. The rest is for the files inside, and for Snakemake's records
of them, whose names are a third longer."""
NAME_PATTERN = r"\w[\w.+-]*"

RELAY_IS_GONE = (
    "TVM removed Relay and the graph executor in 0.20; set benchmark.executor to `bytecode` or "
    "`compiled`, the two modes of the Relax VM"
)
_RELAY_KEYS = ("backend", "relay", "ir", "graph_executor")


def field_docstrings(section: type) -> dict[str, str]:
    """pydantic's `use_attribute_docstrings` reads these on import, which slows every job."""
    definition: Any = ast.parse(inspect.getsource(section)).body[0]
    return {
        ast.unparse(field.target): inspect.cleandoc(ast.literal_eval(text.value))
        for field, text in itertools.pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }


def _add_descriptions(schema: dict[str, Any], section: type) -> None:
    for name, text in field_docstrings(section).items():
        schema["properties"][name]["description"] = text


class Section(BaseModel):
    """A mapping in the config. The docstring under a field is its entry in the reference.

    A validator refuses a value with `ValueError("the cause; the fix")`, and the loader puts the
    key in front. Numbers may come as text: YAML reads `1e-4` as text, and `--config` every value.
    """

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, json_schema_extra=_add_descriptions
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        if given is None:  # a heading whose keys are all commented out
            return {}
        if isinstance(given, dict):
            known = [field.alias or name for name, field in cls.model_fields.items()]
            for key in given:
                if key in _RELAY_KEYS:
                    raise ValueError(f"unknown key {key!r}; {RELAY_IS_GONE}")
                if key not in known:
                    raise ValueError(f"unknown key {str(key)[:80]!r}; {suggest(str(key), known)}")
        return given

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_truth_as_number(cls, given: Any, info: ValidationInfo) -> Any:
        if isinstance(given, bool) and info.field_name is not None:
            types = types_in(cls.model_fields[info.field_name].annotation)
            if bool not in types and Any not in types:
                words = "true, yes or on" if given else "false, no or off"
                if int in types or float in types:
                    raise ValueError(f"expected a number, not {words}")
                raise ValueError(f"{words} is not a value for this key; if it is text, quote it")
        return given


def types_in(annotation: Any) -> list[Any]:
    """The annotation, and everything that it is made of."""
    return [annotation, *(part for inner in get_args(annotation) for part in types_in(inner))]


def suggest(given: str, known: Iterable[str], otherwise: str | None = None) -> str:
    """The end of a message about a misspelt name: the nearest valid one, else all of them."""
    names = list(known)
    nearest = difflib.get_close_matches(given.lower(), names, n=1, cutoff=0.5)
    if nearest:
        return f"did you mean {nearest[0]!r}?"
    return otherwise or f"use one of {', '.join(names)}"


def check_name(name: str) -> str:
    """A name becomes a folder, a table cell and a word in a command, so it is kept plain."""
    if len(name.encode()) > MAX_NAME_BYTES:
        raise ValueError(f"a name has at most {MAX_NAME_BYTES} bytes; shorten {name[:20]!r}...")
    if not re.fullmatch(NAME_PATTERN, name):
        raise ValueError(
            f"{name!r} cannot be a name; use letters, digits and '_', and after the first "
            "character also '.', '+' and '-'"
        )
    return name


Name = Annotated[str, AfterValidator(check_name)]


def check_folder(given: Path) -> Path:
    """Refuses a path that is too long for the system, and expands a leading ~."""
    if "\0" in str(given):
        raise ValueError("the path holds a NUL character; remove it")
    try:
        folder = given.expanduser()
    except RuntimeError:
        raise ValueError("the path starts in an unknown user's home; spell it out") from None
    for part in folder.parts:
        if (size := len(os.fsencode(part))) > MAX_COMPONENT_BYTES:
            raise ValueError(
                f"the name {part[:20]!r}... is too long for a folder, at {size} bytes; "
                f"shorten it to at most {MAX_COMPONENT_BYTES}"
            )
    if (size := len(os.fsencode(folder.absolute()))) > MAX_FOLDER_BYTES:
        raise ValueError(
            f"the whole path is too long, at {size} bytes; shorten it to at most {MAX_FOLDER_BYTES}"
        )
    return folder


Folder = Annotated[Path, AfterValidator(check_folder)]
