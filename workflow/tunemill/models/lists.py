"""List files: one model a line, as `name`, `name 128` or `name,128`."""

import csv
import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tunemill.config.dynamic import MAX_SIZE
from tunemill.config.model import ModelSpec
from tunemill.errors import TunemillError
from tunemill.support.text import one_line, read_text, without_fences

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
_ONE_QUOTED_CELL = re.compile(r'"((?:[^"]|"")*)"')
_LAST_SIZE = r"(?:[\s,;]+([-+\d.]+))?"
_FILE_ROW = re.compile(rf"(path:.*class:\s*[\w.]+|.*\.pt2){_LAST_SIZE}")
_PATH_ROW = re.compile(rf"((fuser_log|huggingface):\s*(.*?[^\s,;])){_LAST_SIZE}")

log = logging.getLogger(__name__)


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
    named: int
    """How many columns have a title."""

    @property
    def is_plain(self) -> bool:
        """Then its rows read as they would without it, whatever their delimiters."""
        return self.width == 1 or (self.width, self.model, self.batch_size) == (2, 0, 1)

    @property
    def is_padded(self) -> bool:
        """It would be plain without its untitled columns."""
        has_size = self.batch_size is not None and self.batch_size > self.model
        return not self.is_plain and self.named == 1 + has_size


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
            columns = None if header and header.is_padded and _is_bare(line, lines) else header
            cells, delimiter = _split(line, lines, columns)
            if not "".join(cells).strip("-: "):  # blank, or the rule under a Markdown header
                continue
            if found := _as_header(cells, delimiter):
                header, title = found, None
                continue
            if next(filter(None, cells)).lower() in _SUM_TITLES:
                continue
            if columns and not columns.is_plain and delimiter == columns.delimiter:
                model, size = _by_header(cells, columns, lines)
            else:
                model, size = _by_position(cells, columns)
            if re.fullmatch(r"[1-9]\d{0,2}\.000", size):
                lines.warn(f"{size} is read as {size[:-4]}; for thousands, write {size[:-4]}000")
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
        self.folder = file.parent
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

    def warn(self, doubt: str) -> None:
        log.warning("tunemill: warning: %s, line %d: %s", self._file, self.number, doubt)


def _split(line: str, rest: _Lines, header: _Header | None) -> tuple[list[str], str]:
    """A row's cells, and the delimiter between them. Hand-written lists mix delimiters."""
    row = _without_comment(line)
    # A sheet that holds whole rows in its first column exports each as one quoted cell.
    padding = _PADDING if header is None or header.is_plain else " "
    if quoted := _ONE_QUOTED_CELL.fullmatch(row.strip(padding)):
        row = _without_comment(quoted[1].replace('""', '"'))
    if row.strip(_PADDING + '"').lower() in ("sep=", ""):  # Excel's hint, or nothing
        return [], " "
    if header and not header.is_plain and header.delimiter != " " and header.delimiter in row:
        while _ends_inside_quotes(row, header.delimiter):
            if (more := next(rest, None)) is None:
                raise ValueError("a quote is never closed; add the closing quote")
            row += f"\n{more}"
        return _cells(row, header.delimiter), header.delimiter
    if row.count('"') % 2:  # a stray quote, which encloses nothing
        row = row.replace('"', "")
    if (header is None or header.is_plain) and (cells := _path_and_size(row, rest.folder)):
        return cells, " "
    for delimiter in _DELIMITERS:
        cells = _cells(row.rstrip(_PADDING), delimiter)
        # The name of a saved program may hold the delimiter too.
        if end := next((at for at, cell in enumerate(cells) if ".pt2" in cell), 0):
            whole = delimiter.join(_read_row(row, delimiter)[: end + 1])
            cells[: end + 1] = [whole.strip(_PADDING)]
        if sum(map(bool, cells)) > 1 and not _cuts_quoted_cell(cells):
            return cells, delimiter
    return _words(row.strip(_PADDING), header), " "


def _is_bare(line: str, lines: _Lines) -> bool:
    """Whether a row has no row number and no note, so that its padding does not matter."""
    if re.match(r'[\s"|]*\d+["\s]*[,;|\t]', line):
        return False
    others = list(filter(None, _split(line, lines, None)[0]))[1:]
    return len(others) < 2 and all(map(_is_numeric, others))


def _path_and_size(row: str, folder: Path) -> list[str]:
    """The cells of a row that names a file or a folder, whose path may hold delimiters."""
    row = row.replace('"', "").strip(_PADDING)
    if match := _FILE_ROW.fullmatch(row):
        return list(match.groups(""))
    if (match := _PATH_ROW.fullmatch(row)) is None:
        return []
    model, source, path, size = match.groups("")
    # A word after a delimiter is no batch size. Digits are one, unless such a path exists.
    is_local = source == "fuser_log" or path.startswith((".", "/", "~"))
    has_word = re.search(r"[,;|]\s*[^\W\d]", path)
    # Unlike Path's, these do not raise on a name that is too long or on an unknown user.
    exists = os.path.exists(folder / os.path.expanduser(path))  # noqa: PTH110, PTH111
    return [model, size] if exists or (is_local and has_word) else []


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
    return _Header(delimiter, len(cells), model, size, sum(map(bool, cells)))


def _by_header(cells: list[str], header: _Header, lines: _Lines) -> tuple[str, str]:
    cells = cells + [""] * header.width
    is_too_long = any(cells[header.width :])
    if header.batch_size is not None and header.delimiter in ", ":
        size, after = cells[header.batch_size : header.batch_size + 2]
        if _may_be_one_number(size, after):
            if is_too_long or after.startswith("0"):
                raise ValueError(_as_one_number(size, after))
            # The next column may well hold three digits of its own.
            lines.warn(f"the batch size is read as {size}, but {_as_one_number(size, after)}")
    if is_too_long:
        raise _too_many_cells(header)
    if not cells[header.model]:
        raise ValueError("its model is empty; fill it in, or remove the row")
    if header.batch_size is None:
        if number := next(filter(_is_numeric, cells[header.model :]), None):
            raise ValueError(
                f"{number} may be a batch size, but no column is named `batch size`; name one so"
            )
        return cells[header.model], ""
    return cells[header.model], cells[header.batch_size]


def _by_position(cells: list[str], header: _Header | None) -> tuple[str, str]:
    model, *others = filter(None, cells)
    if len(others) > 1:
        if _may_be_one_number(*others[:2]):
            raise ValueError(_as_one_number(*others[:2]))
        if header and header.is_plain:
            raise _too_many_cells(header)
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


def _may_be_one_number(size: str, after: str) -> bool:
    return re.fullmatch(r"[1-9]\d{0,2},\d{3}(\.0*)?", f"{size},{after}") is not None


def _as_one_number(size: str, after: str) -> str:
    return f"{size},{after} may be one number; if so, write {size}{after}"


def _too_many_cells(header: _Header) -> ValueError:
    return ValueError(f"it has more cells than the header's {header.width}; name every column")


def _is_numeric(cell: str) -> bool:
    return any(map(str.isdecimal, cell)) and not cell.strip("0123456789+-.,")


def _batch_size(cell: str, delimiter: str) -> int:
    """As spreadsheets show whole numbers: 1024, 1,024, 1 024, 8.0, 8,00 or 8E+00."""
    # Where the comma is the decimal mark, cells are not separated by it.
    if delimiter != "," and re.fullmatch(r"[1-9]\d{0,2},000", cell):
        raise ValueError(f"{cell!r} may mean {cell[:-4]} or {cell[:-4]}000; write one of these")
    if re.fullmatch(r"\d(\.\d+)?[eE]\+?0?\d", cell) and float(cell).is_integer():
        cell = str(int(float(cell)))
    grouped = re.fullmatch(r"([1-9]\d{0,2}(?:[, '\u2019\u202f_]\d{3})+)(?:\.0*)?", cell)
    number = grouped or re.fullmatch(r"(\d{1,9})(?:[.,]0*)?", cell)
    size = int("".join(filter(str.isdecimal, number[1]))) if number else 0
    if not 1 <= size <= MAX_SIZE:
        raise ValueError(f"cannot read {cell[:80]!r} as a batch size; {_HOW_TO_WRITE}")
    return size
