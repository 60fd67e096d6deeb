"""One named model, with everything that decides its export."""

from pathlib import Path
from typing import Any

from pydantic import Field

from tunemill.config.dynamic import DimensionSpec
from tunemill.config.model import Dtype, Embedding
from tunemill.support.records import Value, is_empty

RANDOM = "random"
PRETRAINED = "pretrained"


class ModelEntry(Value):
    """The fields after `ref` mean what they do in `ModelSpec`. Paths are absolute."""

    name: str
    source: str
    """A key of `sources.SOURCES`."""
    ref: str
    """What the source knows the model by: a name, a hub id, a class or a graph's number."""
    location: Path | None = None
    """The file or folder that holds the model, if it is local."""
    files: tuple[Path, ...] = ()
    """The export is stale when one of these changes."""
    batch_size: int | None = None
    seq_len: int | None = None
    image_size: int | None = None
    weights: str = RANDOM
    """A user's own model with its own weights has `PRETRAINED` too."""
    seed: int = 0
    dtype: Dtype | None = None
    config: dict[str, Any] = Field(default_factory=dict)
    architecture: str | None = None
    embedding: Embedding | None = Field(default=None, exclude_if=is_empty)
    revision: str | None = Field(default=None, exclude_if=is_empty)
    """In an export, the commit that it was resolved to."""
    dynamic: dict[str, DimensionSpec] = Field(default_factory=dict, exclude_if=is_empty)

    @property
    def checkpoint(self) -> Path | None:
        return None if self.weights in (RANDOM, PRETRAINED) else Path(self.weights)
