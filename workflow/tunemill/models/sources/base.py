"""What a model source is. The Snakefile imports every source, so they import torch only to load."""

import difflib
import importlib.util
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from tunemill.config.base import MAX_NAME_BYTES
from tunemill.config.model import ModelSpec
from tunemill.errors import TunemillError
from tunemill.models.entry import PRETRAINED, RANDOM, ModelEntry
from tunemill.support.packages import how_to_install
from tunemill.support.records import Record
from tunemill.support.text import one_line

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class Call:
    """The arguments of one call to a model."""

    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class LoadedModel:
    module: "nn.Module"
    """In evaluation mode."""
    example: Callable[[int], Call]
    """Makes example number 0, 1, ..., under a seed of its own. The first is the one to time."""
    fills: Mapping[str, int] = field(default_factory=dict)
    """The inputs that a caller may leave out, and the value that each is then filled with."""
    checkpoint: Mapping[str, Any] | None = None
    """The entry's checkpoint, if the source has read it to see how to build the model."""


@dataclass(frozen=True)
class Folders:
    """Where sources look for local models."""

    base: Path
    torchbench: Path | None = None

    def resolve(self, path: str) -> Path:
        try:
            return (self.base / Path(path).expanduser()).absolute()
        except RuntimeError:
            raise TunemillError(f"{path} starts in an unknown user's home; spell it out") from None

    def file(self, path: str) -> Path:
        resolved = self.resolve(path)
        try:
            found = resolved.is_file()
        except OSError as error:
            raise TunemillError(
                f"cannot read {one_line(path, 200)}: {error.strerror}; check the path"
            ) from None
        if not found:
            raise TunemillError(f"there is no file {resolved}; check the path")
        return resolved


class Source(ABC):
    prefix: ClassVar[str]
    options: ClassVar[frozenset[str]] = frozenset()
    """The keys of `ModelSpec` that it takes, beyond those that every source does."""
    own_weights: ClassVar[bool] = False
    """Whether its models keep their weights, unless a checkpoint replaces them."""
    prepares: ClassVar[frozenset[str]] = frozenset()
    """Which of `texts` and `images` it can turn into its models' inputs."""

    def entries(self, ref: str, spec: ModelSpec, folders: Folders) -> list[ModelEntry]:
        """The models that `prefix:ref` stands for. Quick, and without torch."""
        return [self.entry(ref, spec, folders, name=ref)]

    def pinned(self, entry: ModelEntry) -> ModelEntry:
        """The entry to export, whose model is the same whenever a later stage builds it again."""
        return entry

    def assumption(self, entry: ModelEntry) -> str | None:
        """A note for the report, if `load` assumes something that no check can verify."""
        return None

    def preprocessing_files(self, entry: ModelEntry) -> list[Path]:
        """The local files that say how texts or images become inputs."""
        return []

    def tokenizer(self, entry: ModelEntry, module: "nn.Module") -> Any:
        """A transformers tokenizer that can pad, if the source `prepares` texts."""
        raise NotImplementedError

    def image_transform(
        self, entry: ModelEntry, module: "nn.Module", size: tuple[int, int]
    ) -> Callable[[Any], Any]:
        """If the source `prepares` images: from a PIL image to a tensor, with channels first.

        `size` is the height and width that the model takes. A tensor of another size is cropped.
        """
        raise NotImplementedError

    def save_preprocessing(  # noqa: B027
        self, entry: ModelEntry, module: "nn.Module", folder: Path
    ) -> None:
        """Writes the files that a server needs beside the bundle, such as a tokenizer's."""

    @abstractmethod
    def load(self, entry: ModelEntry) -> LoadedModel:
        """Build the model. The caller seeds first, and applies checkpoints and dtypes after."""

    def entry(
        self,
        ref: str,
        spec: ModelSpec,
        folders: Folders,
        *,
        name: str,
        location: Path | None = None,
        files: Iterable[Path] = (),
    ) -> ModelEntry:
        weights = spec.weights or RANDOM
        if weights not in (RANDOM, PRETRAINED):
            checkpoint = _checkpoint(weights, folders)
            weights, files = str(checkpoint), [*files, checkpoint]
        elif self.own_weights:
            weights = PRETRAINED
        # The keys that a spec and an entry share are copied, unless they are set here.
        fields = {key: value for key, value in spec if key in ModelEntry.model_fields}
        fields |= {"name": plain_name(name), "weights": weights, "files": tuple(files)}
        return ModelEntry(source=self.prefix, ref=ref, location=location, **fields)


class Listing(Record):
    """The models of a suite."""

    FORMAT = "tunemill-catalogue"

    names: tuple[str, ...]
    aliases: tuple[str, ...] = ()
    """Older names that still load, but that a selection of the whole suite leaves out."""

    @cached_property
    def accepted(self) -> frozenset[str]:
        return frozenset(self.names + self.aliases)


class Suite(Source):
    """A source whose models can be listed."""

    package: ClassVar[str | None] = None
    """The package whose version decides the listing. None: listing is cheap, and not cached."""

    @abstractmethod
    def listing(self, folders: Folders) -> Listing | None:
        """None when the suite is not set up. Runs in a subprocess if there is a `package`."""

    def listed_name(self, ref: str, folders: Folders) -> str | None:
        """What the listing must hold for `ref` to load, or None if no listing can tell."""
        return ref

    @property
    def setup(self) -> str:
        """What a user does to get the suite."""
        return how_to_install(str(self.package))

    def check_installed(self) -> None:
        if self.package and importlib.util.find_spec(self.package) is None:
            raise TunemillError(f"{self.prefix} models need {self.package}; {self.setup}")


def plain_name(text: str) -> str:
    """A valid model name that stays close to `text`."""
    name = re.sub(r"[^\w.+-]+", "_", text).lstrip(".+-") or "model"
    return name.encode()[:MAX_NAME_BYTES].decode(errors="ignore")


def unknown_model(name: str, where: str, known: Iterable[str]) -> TunemillError:
    """`known` may carry source prefixes, which are shown but not matched."""
    by_bare_name: dict[str, list[str]] = {}
    for full_name in known:
        by_bare_name.setdefault(full_name.rpartition(":")[2].lower(), []).append(full_name)
    nearest = difflib.get_close_matches(name.lower(), by_bare_name, n=3)
    candidates = [full_name for bare_name in nearest for full_name in by_bare_name[bare_name]]
    fix = f"did you mean {' or '.join(candidates)}?" if candidates else "see `tunemill models`"
    return TunemillError(f"there is no model {name!r} in {where}; {fix}")


def _checkpoint(path: str, folders: Folders) -> Path:
    try:
        return folders.file(path)
    except TunemillError:
        raise TunemillError(
            f"weights: there is no file {one_line(str(folders.resolve(path)), 300)}; "
            f"use {RANDOM}, {PRETRAINED} or the path of a checkpoint"
        ) from None
