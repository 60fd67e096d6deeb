"""List files: one model a line, as `name`, `name 128` or `name,128`."""

import re
from dataclasses import dataclass
from pathlib import Path

from tunemill.config.dynamic import MAX_SIZE
from tunemill.errors import TunemillError
from tunemill.text import one_line, read_text, without_fences

MAX_LINE_LENGTH = 4096
SUITE_OF_FILE = {
    "timm_models_list": "timm",
    "huggingface_models_list": "huggingface",
    "torchbench_models_list": "torchbench",
    "all_torchbench_models_list": "torchbench",
}
"""The lists of PyTorch's compiler benchmarks, which also come with endings such as `_cpu`."""

_SEPARATORS = " \t\u00a0,;"
_COMMENT = re.compile(r"(^|\s)#.*|[,;]#\s.*")
"""A cell such as #DIV/0! is a spreadsheet's error, and no comment."""
_HEADER = re.compile(
    r"(model|name|model[ _-]?name)s?([\s,;]+(batch[ _-]?sizes?|batch|bs|size))?|sep=.?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Listed:
    model: str
    batch_size: int | None = None
    line: int | None = None


def suite_of(file: Path) -> str | None:
    return next(
        (suite for stem, suite in SUITE_OF_FILE.items() if file.stem.startswith(stem)), None
    )


def read_list(file: Path) -> list[Listed]:
    models: list[Listed] = []
    for number, line in enumerate(without_fences(read_text(file)).split("\n"), start=1):
        if len(line) > MAX_LINE_LENGTH:
            raise TunemillError(
                f"{file}, line {number}: longer than {MAX_LINE_LENGTH} characters; "
                "write one model a line"
            )
        # Spreadsheets quote cells, and pad rows with empty ones.
        row = _COMMENT.sub("", line.replace('"', "").lstrip(_SEPARATORS)).strip(_SEPARATORS)
        if not row or (not models and _HEADER.fullmatch(row)):
            continue
        try:
            models.append(Listed(*_split(row), line=number))
        except ValueError as error:
            raise TunemillError(one_line(f"{file}, line {number}: {error}")) from None
    if not models:
        raise TunemillError(f"{file} names no model; write one a line")
    return models


def _split(row: str) -> tuple[str, int | None]:
    """From the right, since a path may hold spaces and `path:FILE,class:NAME` holds a comma."""
    last = re.split(r"[\s,;]", row)[-1]
    model = row.removesuffix(last).rstrip(_SEPARATORS)
    may_hold_separators = ":" in model or row.endswith(".pt2")
    if not model or (may_hold_separators and not re.fullmatch(r"[-+\d.]+", last)):
        return row, None
    size = re.fullmatch(r"([0-9]{1,9})(\.0*)?", last)
    is_one_cell = ":" in model or model.endswith(".pt2") or not re.search(r"[\s,;]", model)
    if not (size and 1 <= int(size[1]) <= MAX_SIZE and is_one_cell):
        raise ValueError(
            f"cannot read {row[:80]!r}; write a model, and optionally a batch size "
            f"from 1 to {MAX_SIZE}"
        )
    return model, int(size[1])
