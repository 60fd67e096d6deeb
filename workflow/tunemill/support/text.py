"""Reading the text and CSV that users write, and shortening text for messages."""

import csv
import json
import logging
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from tunemill.errors import TunemillError

MEBIBYTE = 2**20


def read_text(path: Path, max_bytes: int = 4 * MEBIBYTE, is_log: bool = False) -> str:
    """The file's text, without a byte order mark, and with every line ending in a line feed.

    A log holds whatever a program printed, so bytes that are not text are dropped from it.
    """
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise TunemillError(f"cannot read {path}: {error.strerror}; check the path") from None
    if len(content) > max_bytes:
        raise TunemillError(
            f"{path} is larger than the limit of {max_bytes / MEBIBYTE:g} MiB; split it"
        )
    if is_log:
        content = content.lstrip(b"\0")  # left by truncating a log that is being written
    encoding = json.detect_encoding(content)  # UTF-8, -16 or -32; it is not particular to JSON
    try:
        text = content.decode(encoding, "ignore" if is_log else "strict")
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(encoding, "ignore").count("\n") + 1
        raise TunemillError(f"{path} is not UTF-8 text at line {line}; save it as UTF-8") from None
    if not is_log and "\0" in text:
        raise TunemillError(f"{path} is not UTF-8 text; save it as UTF-8")
    return text.replace("\0", "").replace("\r\n", "\n").replace("\r", "\n")


def read_row(lines: Iterable[str], delimiter: str) -> list[str]:
    """The cells of one CSV row. It takes further lines only for a quoted cell that spans them."""
    return next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))


def warn(message: str) -> None:
    logging.getLogger("tunemill").warning("tunemill: warning: %s", message)


def one_line(text: str, max_length: int = 500) -> str:
    """Any message, fit for a table cell or a terminal line."""
    printable = "".join(char if char.isprintable() else " " for char in text[: 20 * max_length])
    line = " ".join(printable.split())
    return line if len(line) <= max_length else line[: max_length - 3] + "..."


def some_of(names: Sequence[str], most: int = 10) -> str:
    shown = ", ".join(names[:most])
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown


def without_fences(text: str) -> str:
    """Blanks the Markdown fences that come along when an example is copied."""
    return re.sub(r"^```\w*[ \t]*$", "", text, flags=re.MULTILINE)
