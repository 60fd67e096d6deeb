"""List files: one model a line, as `name`, `name 128` or `name,128`, or a table with a header."""

import csv
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tunemill.config.dynamic import MAX_SIZE
from tunemill.config.model import ModelSpec
from tunemill.errors import TunemillError
from tunemill.support.text import one_line, read_row, read_text, warn, without_fences

MAX_LINE_LENGTH = 4096

_DELIMITERS = "\t;|,"
"""In the order in which a row is tried. A row with none of these is split at its spaces."""
_PADDING = " " + _DELIMITERS
_MODEL_TITLES = ("model", "models", "modelname", "modelnames", "modelid", "name", "names")
_BATCH_TITLES = ("batchsize", "batchsizes", "batch", "bs", "bsz", "size")
_SUM_TITLES = ("total", "total:", "sum", "grand total")
_CONFIG_KEYS = {key.replace("_", ""): key for key in ModelSpec.model_fields if key != "model"}
_HOW_TO_WRITE = f"write a model, and optionally a batch size from 1 to {MAX_SIZE}"

_LAST_SIZE = r"(?:[\s,;]+([-+\d.]+))?"
_FILE_MODEL = re.compile(rf'(path:.*class:\s*[\w.]+|.*\.pt2)"*(?:{_LAST_SIZE}$|(?=[\s;|,]))')
_PATH_MODEL = re.compile(rf"((fuser_log|huggingface):\s*(.*?[^\s,;])){_LAST_SIZE}")


@dataclass(frozen=True)
class ListedModel:
    model: str
    batch_size: int | None = None
    line: int | None = None


@dataclass(frozen=True)
class _Header:
    delimiter: str
    titles: list[str]
    model: int
    batch_size: int | None

    @property
    def is_plain(self) -> bool:
        """It names only a model, or a model and then a batch size, so its rows do not need it."""
        return len(self.titles) == 1 or (len(self.titles), self.model, self.batch_size) == (2, 0, 1)

    @property
    def is_padded(self) -> bool:
        """It would be plain without its untitled columns."""
        has_size = self.batch_size is not None and self.batch_size > self.model
        return sum(map(bool, self.titles)) == 1 + has_size


def read_list(file: Path) -> list[ListedModel]:
    lines = _numbered_lines(file)
    models: list[ListedModel] = []
    header: _Header | None = None
    # Text before the first model is the table's title if a header follows, and an error if not.
    first_error = None
    for number, line in lines:
        where = f"{file}, line {number}"
        cells: list[str] = []
        try:
            table = header if header and _needs_header(line, header, file.parent) else None
            cells, delimiter = _split(line, lines, table, file.parent)
            if not "".join(cells).strip("-: "):  # blank, or the rule under a Markdown header
                continue
            if found := _as_header(cells, delimiter):
                header, first_error = found, None
            elif next(filter(None, cells)).lower() not in _SUM_TITLES:
                if table and delimiter == table.delimiter:
                    model, size = _by_header(cells, table, where)
                else:
                    model, size = _by_position(cells, header)
                models.append(ListedModel(model, _batch_size(size, delimiter, where), number))
        except (ValueError, csv.Error) as error:
            first_error = first_error or TunemillError(one_line(f"{where}: {error}"))
            if models or header or not cells or any(map(_is_numeric, cells[1:2])):
                break
    if first_error or not models:
        raise first_error or TunemillError(f"{file} names no model; write one a line")
    return models


def _numbered_lines(file: Path) -> Iterator[tuple[int, str]]:
    text = without_fences(read_text(file)).replace("\u00a0", " ")
    for number, line in enumerate(text.split("\n"), start=1):
        if len(line) > MAX_LINE_LENGTH:
            raise TunemillError(
                f"{file}, line {number}: longer than {MAX_LINE_LENGTH} characters; "
                "write one model a line"
            )
        yield number, line


def _needs_header(line: str, header: _Header, folder: Path) -> bool:
    """Under a padded header, only a row with a row number or a note does."""
    if header.is_plain or not header.is_padded or re.match(r'[\s"|]*\d+["\s]*[,;|\t]', line):
        return not header.is_plain
    others = list(filter(None, _split(line, iter(()), None, folder)[0]))[1:]
    return len(others) > 1 or not all(map(_is_numeric, others))


def _split(
    line: str, lines: Iterator[tuple[int, str]], table: _Header | None, folder: Path
) -> tuple[list[str], str]:
    """A row's cells, and the delimiter between them. Hand-written lists mix delimiters."""
    row = _without_comment(line)
    # A sheet that holds whole rows in its first column exports each as one quoted cell.
    whole = row.strip(" " if table else _PADDING)
    if whole[:1] == whole[-1:] == '"' and '"' not in whole[1:-1].replace('""', ""):
        row = _without_comment(read_row([whole], ",")[0])
    if row.strip(_PADDING + '"').lower() in ("sep=", ""):  # Excel's hint, or nothing
        return [], " "
    if table and table.delimiter != " " and table.delimiter in row:
        return _cells(_continued(row, lines), table.delimiter), table.delimiter
    if row.count('"') % 2:  # a stray quote, which encloses nothing
        row = row.replace('"', "")
    if table is None:
        row = _quote_path(row, folder)
    for delimiter in _DELIMITERS:
        cells = _cells([row.rstrip(_PADDING)], delimiter)
        if table and (end := next((at for at, cell in enumerate(cells) if ".pt2" in cell), 0)):
            # The name of a saved program may hold the delimiter.
            cells[: end + 1] = [
                delimiter.join(read_row([row], delimiter)[: end + 1]).strip(_PADDING)
            ]
        has_several = sum(map(bool, cells)) > 1 or not cells[-1]  # as in `resnet18,""`
        if has_several and not any(cell.count('"') % 2 for cell in cells):
            return [cell.strip('"') for cell in cells], delimiter
    words = [word.strip(_PADDING) for word in read_row([row.strip(_PADDING)], " ")]
    if (":" in row or ".pt2" in row) and not (table and len(table.titles) > 2):
        # A path may hold spaces, so only a final number is split off.
        text, last = row.replace('"', "").strip(_PADDING), next(filter(None, reversed(words)))
        is_size = text != last and _is_numeric(last)
        words = [text.removesuffix(last).rstrip(_PADDING), last] if is_size else [text]
    return words, " "


def _continued(row: str, lines: Iterator[tuple[int, str]]) -> Iterator[str]:
    yield row + "\n"
    yield from (line + "\n" for _, line in lines)
    raise ValueError("a quote is never closed; add the closing quote")


def _without_comment(line: str) -> str:
    """A cell such as #DIV/0! is a spreadsheet's error, and no comment."""
    if line.lstrip(_PADDING + '"').startswith("#"):
        return ""
    starts = (match.start() for match in re.finditer(r"(?<=\s)#|(?<=[;|,])#\s", line))
    return line[: next((at for at in starts if line.count('"', 0, at) % 2 == 0), None)]


def _quote_path(row: str, folder: Path) -> str:
    """A path at the start of a row may hold delimiters, and people do not put it in quotes."""
    start = row.lstrip(_PADDING + '"').rstrip(_PADDING)
    if match := _FILE_MODEL.match(start):
        model, size = (part.replace('"', "") for part in match.groups(""))
        return f'"{model}" {size}' if size else f'"{model}"{start[match.end() :]}'
    if (match := _PATH_MODEL.fullmatch(start.replace('"', "").rstrip(_PADDING))) is None:
        return row
    model, source, path, size = match.groups("")
    # A word after a delimiter cannot be a batch size, so it belongs to a local path.
    is_local = source == "fuser_log" or path.startswith((".", "/", "~"))
    has_word = re.search(r"[,;|]\s*[^\W\d]", path)
    # Unlike Path's, these do not raise on a name that is too long or on an unknown user.
    exists = os.path.exists(folder / os.path.expanduser(path))  # noqa: PTH110, PTH111
    return f'"{model}" {size}' if exists or (is_local and has_word) else row


def _cells(lines: Iterable[str], delimiter: str) -> list[str]:
    """`path:FILE,class:NAME` is one cell in any column, though people write it without quotes."""
    cells = read_row(lines, delimiter)
    start = next((at for at, cell in enumerate(cells) if cell.startswith("path:")), None)
    if start is not None:
        end = next((at for at in range(start, len(cells)) if "class:" in cells[at]), start)
        cells[start : end + 1] = [delimiter.join(cells[start : end + 1])]
    return [cell.strip(_PADDING) for cell in cells]


def _as_header(cells: list[str], delimiter: str) -> _Header | None:
    if delimiter == " ":  # `batch size` and `model name` are one title each
        cells = re.sub("(?<=batch) (?=s)|(?<=l) (?=name)", "", " ".join(cells).lower()).split()
    titles = ["".join(filter(str.isalnum, cell.partition("(")[0].lower())) for cell in cells]
    model = next((titles.index(each) for each in _MODEL_TITLES if each in titles), None)
    size = next((titles.index(each) for each in _BATCH_TITLES if each in titles), None)
    # A row of data may have such a word among its notes, but a header has no number or source.
    if model is None or any(_is_numeric(cell) or ":" in cell[:-1] for cell in cells):
        return None
    if delimiter == " " and size is None and len(cells) > 1:
        return None
    for column, title in enumerate(titles):
        if column in (model, size) and titles.count(title) > 1:
            raise ValueError(f"two columns are named {cells[column]!r}; keep one")
        if column not in (model, size) and title in _CONFIG_KEYS:
            fix = "remove that column, and set the key in the config"
            raise ValueError(f"a list cannot set `{_CONFIG_KEYS[title]}`; {fix}")
    return _Header(delimiter, cells, model, size)


def _by_header(cells: list[str], header: _Header, where: str) -> tuple[str, str]:
    is_too_long = any(cells[len(header.titles) :])
    cells = cells + [""] * len(header.titles)
    size, after = ("", "") if header.batch_size is None else cells[header.batch_size :][:2]
    if header.delimiter in ", " and (doubt := _split_thousands(size, after)):
        if is_too_long or after.startswith("0"):
            raise ValueError(doubt)
        # The next column may well hold three digits of its own.
        warn(f"{where}: the batch size is read as {size}, but {doubt}")
    if is_too_long:
        raise _too_many_cells(header)
    if not cells[header.model]:
        raise ValueError("its model is empty; fill it in, or remove the row")
    if header.batch_size is None and (numbers := list(filter(_is_numeric, cells[header.model :]))):
        raise ValueError(
            f"{numbers[0]} may be a batch size, but no column is named `batch size`; name one so"
        )
    return cells[header.model], size


def _by_position(cells: list[str], header: _Header | None) -> tuple[str, str]:
    model, *others = filter(None, cells)
    if len(others) > 1:
        if doubt := _split_thousands(*others[:2]):
            raise ValueError(doubt)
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


def _split_thousands(size: str, after: str) -> str | None:
    """What to tell the user if two cells may be one number that was split at its comma."""
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}(\.0*)?", f"{size},{after}"):
        return f"{size},{after} may be one number; if so, write {size}{after}"
    return None


def _too_many_cells(header: _Header) -> ValueError:
    width = len(header.titles)
    return ValueError(f"it has more cells than the header's {width}; name every column")


def _is_numeric(cell: str) -> bool:
    return any(map(str.isdecimal, cell)) and not cell.strip("0123456789+-.,")


def _batch_size(cell: str, delimiter: str, where: str) -> int | None:
    """As spreadsheets show whole numbers: 1024, 1,024, 1 024, 8.0, 8,00 or 8E+00."""
    if not cell:
        return None
    units = cell[:-4]
    if re.fullmatch(r"[1-9]\d{0,2}\.000", cell):
        warn(f"{where}: {cell} is read as {units}; for thousands, write {units}000")
    # In a file that is not separated by commas, the comma may be the decimal mark.
    if delimiter != "," and re.fullmatch(r"[1-9]\d{0,2},000", cell):
        raise ValueError(f"{cell!r} may mean {units} or {units}000; write one of these")
    if re.fullmatch(r"\d(\.\d+)?[eE]\+?0?\d", cell) and float(cell).is_integer():
        cell = str(int(float(cell)))
    grouped = re.fullmatch(r"([1-9]\d{0,2}(?:[, '\u2019\u202f_]\d{3})+)(?:\.0*)?", cell)
    number = grouped or re.fullmatch(r"(\d{1,9})(?:[.,]0*)?", cell)
    size = int("".join(filter(str.isdecimal, number[1]))) if number else 0
    if not 1 <= size <= MAX_SIZE:
        raise ValueError(f"cannot read {cell[:80]!r} as a batch size; {_HOW_TO_WRITE}")
    return size
