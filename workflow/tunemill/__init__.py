"""Tune PyTorch models with TVM's MetaSchedule, check them, and compare them with their peers."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tunemill.runtime.model import Model


def load(bundle: str | Path, threads: int | None = None) -> "Model":
    """Load a bundle: a callable that takes and returns what the PyTorch model does.

    A bundle is native code, so load only those from people you trust. `threads` defaults to the
    count that it was tuned for, or to the number of usable CPUs if that is smaller.
    """
    from tunemill.runtime.model import Model

    return Model(Path(bundle), threads)
