"""The files behind a model's `data` and `quality`. The Snakefile runs this, without torch."""

import os
import random
from pathlib import Path
from typing import Literal

from tunemill.config.quality import QualityConfig, function_in
from tunemill.config.user_code import PREFIX, local_modules
from tunemill.errors import TunemillError
from tunemill.models.entry import ModelEntry
from tunemill.models.sources import SOURCES
from tunemill.models.sources.base import Folders
from tunemill.support.records import Value
from tunemill.support.text import MEBIBYTE, one_line

MAX_EXAMPLES = 1024
"""How many are used, at most. They are a seeded subset of a larger source."""
MAX_ARRAY_BYTES = 8192 * MEBIBYTE
MAX_TEXT_BYTES = 64 * MEBIBYTE
MAX_IMAGE_BYTES = 256 * MEBIBYTE
MAX_FOLDER_ENTRIES = 200_000
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")

Kind = Literal["arrays", "function", "texts", "images"]

_FILES: dict[str, tuple[Kind, int]] = {
    ".npz": ("arrays", MAX_ARRAY_BYTES),
    ".safetensors": ("arrays", MAX_ARRAY_BYTES),
    ".txt": ("texts", MAX_TEXT_BYTES),
}
_FORMS = "use FILE.npz, FILE.safetensors, FILE.txt, path:FILE,function:NAME or a folder of images"


class DataSource(Value):
    kind: Kind
    path: Path
    function: str = ""

    def __str__(self) -> str:
        return f"{self.function}() in {self.path.name}" if self.function else self.path.name


def find_data(written: str, entry: ModelEntry, folders: Folders) -> DataSource:
    if function := function_in(written):
        file = folders.file(str(function[0]))
        return DataSource(kind="function", path=file, function=function[1])
    # Unlike Path.is_dir, this does not raise on a name that is too long for a path.
    if os.path.isdir(path := folders.resolve(written)):  # noqa: PTH112
        kind: Kind = "images"
    elif path.suffix.lower() in _FILES:
        kind, limit = _FILES[path.suffix.lower()]
        check_size(path, folders.file(written).stat().st_size, limit)
    else:
        shown = one_line(str(path), 300)
        raise TunemillError(
            f"{shown} is neither a folder nor a kind of file that is read; {_FORMS}"
        )
    if kind != "arrays" and kind not in SOURCES[entry.source].prepares:
        raise TunemillError(
            f"{entry.name} has no {'tokenizer' if kind == 'texts' else 'preprocessing'} of its own "
            f"for {kind}; give its inputs as FILE.npz or path:FILE,function:NAME"
        )
    return DataSource(kind=kind, path=path)


def find_metric(quality: QualityConfig, folders: Folders) -> QualityConfig:
    """With the path of the user's own metric made absolute."""
    if quality.function is None:
        return quality
    file, name = quality.function
    metric = f"{PREFIX}{folders.file(str(file))},function:{name}"
    return quality.model_copy(update={"metric": metric})


def data_files(data: DataSource, entry: ModelEntry) -> list[Path]:
    """The examples are stale when one of these changes."""
    if data.kind == "function":
        return local_modules(data.path)
    if data.kind == "arrays":
        return [data.path]
    own = image_files(data.path, entry.seed) if data.kind == "images" else [data.path]
    return [*own, *SOURCES[entry.source].preprocessing_files(entry)]


def check_size(path: Path, size: int, limit: int) -> None:
    if size > limit:
        raise TunemillError(
            f"{path} holds {size / MEBIBYTE:,.0f} MiB, and the limit is {limit // MEBIBYTE:,} MiB; "
            f"keep a part of it, as at most {MAX_EXAMPLES:,} examples are used"
        )


def image_files(folder: Path, seed: int) -> list[Path]:
    """A seeded subset, in a seeded order, of the images in the folder and below it."""
    found, entries = [], 0
    for parent, children, names in os.walk(folder, followlinks=True):
        children[:] = [name for name in children if not name.startswith(".")]
        if (entries := entries + len(children) + len(names)) > MAX_FOLDER_ENTRIES:
            raise TunemillError(
                f"{folder} holds more than {MAX_FOLDER_ENTRIES:,} files; name a smaller folder, "
                f"as at most {MAX_EXAMPLES:,} images are used"
            )
        images = (name for name in names if name.lower().endswith(IMAGE_SUFFIXES))
        found += [f"{parent}/{name}" for name in images if not name.startswith(".")]
    if not found:
        raise TunemillError(f"{folder} holds no image, such as a .jpg or a .png; {_FORMS}")
    chosen = random.Random(seed).sample(sorted(found), min(len(found), MAX_EXAMPLES))
    files = list(map(Path, chosen))
    for file in files:
        check_size(file, Folders(folder).file(str(file)).stat().st_size, MAX_IMAGE_BYTES)
    return files
