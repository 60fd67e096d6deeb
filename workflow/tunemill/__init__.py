"""Tune PyTorch models with TVM's MetaSchedule, check them, and compare them with their peers."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from tunemill.errors import AccuracyWarning

if TYPE_CHECKING:
    from tunemill.runtime.model import Model


def load(bundle: str | Path, threads: int | None = None) -> "Model":
    """Load a bundle: a callable that takes and returns what the PyTorch model does.

    A bundle is native code, so load only those from people you trust. `threads` defaults to the
    count that it was tuned for, or to the number of usable CPUs if that is smaller.

    An `AccuracyWarning` gives the reason if the bundle has not passed the accuracy gate.
    """
    from tunemill.bundle.verdict import why_not_passed
    from tunemill.runtime.model import Model

    model = Model(Path(bundle), threads)
    if reason := why_not_passed(Path(bundle)):
        warnings.warn(f"the bundle {bundle} {reason}", AccuracyWarning, stacklevel=2)
    return model
