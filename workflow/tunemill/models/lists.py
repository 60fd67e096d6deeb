"""List files: one model a line, as `name`, `name 128` or `name,128`."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tunemill.config.dynamic import MAX_SIZE
from tunemill.config.model import ModelSpec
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

_DELIMITERS = "\t;|,"
"""A row with none of these is split at its spaces."""
_PADDING = " \t;|,"
_MODEL_TITLES = ("model", "models", "modelname", "modelnames", "modelid", "name", "names")
_BATCH_TITLES = ("batchsize", "batchsizes", "batch", "bs", "bsz", "size")
_SUM_TITLES = ("total", "total:", "sum", "grand total")
_OTHER_KEYS = {key.replace("_", ""): key for key in ModelSpec.model_fields if key != "batch_size"}
_HOW_TO_WRITE = f"write a model, and optionally a batch size from 1 to {MAX_SIZE}"


@dataclass(frozen=True)
class Listed:
    model: str
    batch_size: int | None = None
    line: int | None = None


def suite_of(file: Path) -> str | None:
    return next(
        (suite for stem, suite in SUITE_OF_FILE.items() if file.stem.startswith(stem)), None
    )


@dataclass(frozen=True)
class _Header:
    delimiter: str
    width: int
    model: int
    batch_size: int | None

    @property
    def is_plain(self) -> bool:
        """Then its rows read as they would without it, whatever their delimiters."""
        return self.width == 1 or (self.width, self.model, self.batch_size) == (2, 0, 1)


def read_list(file: Path) -> list[Listed]:
    lines = _Lines(file)
    models: list[Listed] = []
    header = None
    # Text before the first model is the table's title if a header follows, and a fault if not.
    title: TunemillError | None = None
    for line in lines:
        number = lines.number
        cells: list[str] = []
        try:
            cells, delimiter = _split(line, lines, header)
            if not "".join(cells).strip("-: "):  # blank, or the rule under a Markdown header
                continue
            if found := _as_header(cells, delimiter):
                header, title = found, None
                continue
            if next(filter(None, cells)).lower() in _SUM_TITLES:
                continue
            if header and not header.is_plain and delimiter == header.delimiter:
                model, size = _by_header(cells, header)
            else:
                model, size = _by_position(cells)
            models.append(Listed(model, _batch_size(size, delimiter) if size else None, number))
        except (ValueError, csv.Error) as error:
            fault = TunemillError(one_line(f"{file}, line {number}: {error}"))
            if models or header or not cells or any(map(_is_numeric, cells[1:2])):
                raise title or fault from None
            title = title or fault
    if title:
        raise title
    if not models:
        raise TunemillError(f"{file} names no model; write one a line")
    return models


class _Lines(Iterator[str]):
    """A quoted cell may hold line breaks, so a row can take further lines from here."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._lines = iter(without_fences(read_text(file)).replace("\u00a0", " ").split("\n"))
        self.number = 0

    def __next__(self) -> str:
        line = next(self._lines)
        self.number += 1
        if len(line) > MAX_LINE_LENGTH:
            raise TunemillError(
                f"{self._file}, line {self.number}: longer than {MAX_LINE_LENGTH} characters; "
                "write one model a line"
            )
        return line


def _split(line: str, rest: Iterator[str], header: _Header | None) -> tuple[list[str], str]:
    """A row's cells, and the delimiter between them. Hand-written lists mix delimiters."""
    row = _without_comment(line)
    if row.strip(_PADDING + '"').lower() in ("sep=", ""):  # Excel's hint, or nothing
        return [], " "
    if header and not header.is_plain and header.delimiter != " " and header.delimiter in row:
        while _ends_inside_quotes(row, header.delimiter):
            if (more := next(rest, None)) is None:
                raise ValueError("a quote is never closed; add the closing quote")
            row += f"\n{more}"
        return _cells(row, header.delimiter), header.delimiter
    for delimiter in _DELIMITERS:
        cells = _cells(row.rstrip(_PADDING), delimiter)
        # The name of a saved program may hold the delimiter too.
        if end := next((at for at, cell in enumerate(cells) if ".pt2" in cell), 0):
            whole = delimiter.join(_read_row(row, delimiter)[: end + 1])
            cells[: end + 1] = [whole.strip(_PADDING)]
        if sum(map(bool, cells)) > 1 and not _cuts_quoted_cell(cells):
            return cells, delimiter
    return _words(row.strip(_PADDING), header), " "


def _without_comment(line: str) -> str:
    """A cell such as #DIV/0! is a spreadsheet's error, and no comment."""
    if line.lstrip(_PADDING + '"').startswith("#"):
        return ""
    for at, char in enumerate(line):
        if char == "#" and line.count('"', 0, at) % 2 == 0:
            before, after = line[at - 1], line[at + 1 : at + 2]
            if before.isspace() or (before in _DELIMITERS and after.isspace()):
                return line[:at]
    return line


def _read_row(row: str, delimiter: str) -> list[str]:
    return next(csv.reader([row], delimiter=delimiter, skipinitialspace=True), [])


def _ends_inside_quotes(row: str, delimiter: str) -> bool:
    return _read_row(row + delimiter, delimiter)[-1] != ""


def _cuts_quoted_cell(cells: list[str]) -> bool:
    return any(cell.count('"') % 2 for cell in cells)


def _cells(row: str, delimiter: str) -> list[str]:
    """`path:FILE,class:NAME` is one cell, though people write it without quotes."""
    cells = _read_row(row, delimiter)
    start = next((at for at, cell in enumerate(cells) if cell.startswith("path:")), None)
    if start is not None:
        end = next((at for at in range(start, len(cells)) if "class:" in cells[at]), start)
        cells[start : end + 1] = [delimiter.join(cells[start : end + 1])]
    return [cell.strip(_PADDING) for cell in cells]


def _words(row: str, header: _Header | None) -> list[str]:
    """Only a last word that is a number is split from a model whose path may hold spaces."""
    words = [word.strip(_PADDING) for word in _read_row(row, " ")]
    if (header and header.width > 2) or not (":" in row or ".pt2" in row):
        return words
    if len(words) > 1 and _is_numeric(words[-1]):
        return [row.removesuffix('"').rpartition(words[-1])[0].strip(_PADDING + '"'), words[-1]]
    return [row.strip(_PADDING + '"')]


def _as_header(cells: list[str], delimiter: str) -> _Header | None:
    if delimiter == " ":
        cells = (
            " ".join(cells).lower().replace("batch s", "batchs").replace("l name", "lname").split()
        )
    titles = ["".join(filter(str.isalnum, cell.partition("(")[0].lower())) for cell in cells]
    model = next((titles.index(each) for each in _MODEL_TITLES if each in titles), None)
    size = next((titles.index(each) for each in _BATCH_TITLES if each in titles), None)
    # A row of data may have such a word among its notes, but a header has no number or source.
    if model is None or any(_is_numeric(cell) or ":" in cell[:-1] for cell in cells):
        return None
    if delimiter == " " and size is None and len(cells) > 1:
        return None
    for column, title in enumerate(titles):
        if column not in (model, size) and title in _OTHER_KEYS.keys() - {"model"}:
            raise ValueError(
                f"a list cannot set `{_OTHER_KEYS[title]}`; remove that column, and set the key "
                "in the config"
            )
        if title and titles.count(title) > 1 and column in (model, size):
            raise ValueError(f"two columns are named {cells[column]!r}; keep one")
    return _Header(delimiter, len(cells), model, size)


def _by_header(cells: list[str], header: _Header) -> tuple[str, str]:
    if any(cells[header.width :]):
        raise ValueError(
            f"it has more cells than the header's {header.width}; name every column, and write "
            "numbers without a separator, as in 1024"
        )
    cells = cells + [""] * header.width
    if not cells[header.model]:
        raise ValueError("its model is empty; fill it in, or remove the row")
    if header.batch_size is None:
        if number := next(filter(_is_numeric, cells[header.model :]), None):
            raise ValueError(
                f"{number} may be a batch size, but no column is named `batch size`; name one so"
            )
        return cells[header.model], ""
    size, after = cells[header.batch_size : header.batch_size + 2]
    if header.delimiter == "," and size and re.fullmatch(r"0\d\d", after):
        raise ValueError(f"{size},{after} may be one number; write it without the comma")
    return cells[header.model], size


def _by_position(cells: list[str]) -> tuple[str, str]:
    model, *others = filter(None, cells)
    if len(others) > 1:
        raise ValueError(
            f"cannot read the further column {others[1][:40]!r}; add a header row that names the "
            "columns, such as `model,batch size,notes`, or write only a model and a batch size, "
            "as in `resnet18,1024`"
        )
    if _is_numeric(model):
        raise ValueError("its model is empty; fill it in, or remove the row")
    if len(model.split()) > 1 and ":" not in model and not model.endswith(".pt2"):
        raise ValueError(f"cannot read {model[:80]!r}; {_HOW_TO_WRITE}")
    return model, "".join(others)


def _is_numeric(cell: str) -> bool:
    return any(map(str.isdecimal, cell)) and not cell.strip("0123456789+-.,")


def _batch_size(cell: str, delimiter: str) -> int:
    """As spreadsheets show whole numbers: 1024, 1,024, 1 024, 8.0, 8,00 or 8E+00."""
    # Where the comma is the decimal mark, cells are not separated by it.
    if re.fullmatch(r"[1-9]\d{0,2}[.,]000" if delimiter != "," else r"[1-9]\d{0,2}\.000", cell):
        raise ValueError(f"{cell!r} may mean {cell[:-4]} or {cell[:-4]}000; write one of these")
    if re.fullmatch(r"\d(\.\d+)?[eE]\+?0?\d", cell) and float(cell).is_integer():
        cell = str(int(float(cell)))
    grouped = re.fullmatch(r"([1-9]\d{0,2}(?:[, '\u2019\u202f_]\d{3})+)(?:\.0*)?", cell)
    number = grouped or re.fullmatch(r"(\d{1,9})(?:[.,]0*)?", cell)
    size = int("".join(filter(str.isdecimal, number[1]))) if number else 0
    if not 1 <= size <= MAX_SIZE:
        raise ValueError(f"cannot read {cell[:80]!r} as a batch size; {_HOW_TO_WRITE}")
    return size
