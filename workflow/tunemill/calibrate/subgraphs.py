"""Calibration for the `torch.compile` backend, which sees only a subgraph and its calls."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from tunemill.bundle.nesting import Tree
from tunemill.bundle.structure import Signature, TensorInfo
from tunemill.calibrate.judge import by_examples
from tunemill.calibrate.model import InterpretedModel
from tunemill.calibrate.reuse import reused
from tunemill.calibrate.stage import choose_types, log_choices
from tunemill.config.quality import Precision, QualityConfig
from tunemill.examples.quality import Comparison
from tunemill.examples.store import Example
from tunemill.examples.user_metric import Run
from tunemill.extract.calibration import Calibration
from tunemill.runtime.threads import default_threads
from tunemill.targets.target import Target

_ONE_CALL_FACTOR = 2
"""`keep` is a mean, so one call may lose this many times as much."""


@dataclass(frozen=True)
class SubgraphCalibrator:
    precision: Precision
    quality: QualityConfig | None
    folder: Path
    """Holds the calibrations that the workflow has made for the target."""

    def calibrate(
        self, imported: Path, target: Target, calls: Sequence[Example]
    ) -> tuple[Calibration, bool]:
        """Also says whether it comes from these calls, and not from the results folder."""
        model = InterpretedModel(imported, target, default_threads(target))
        stored = reused(self._stored, model)
        if stored and self.quality:
            found = by_examples(model.signature, calls, self.quality, model.using(stored))
            stored = stored if found.quality >= self.quality.keep else None
        quality = self.quality or QualityConfig()
        calibration = stored or choose_types(model, calls, self.precision, quality)
        log_choices(calibration)
        if calibration.scales and not stored and len(calls) == 1:
            warnings.warn(
                f"{self.folder} has no int8 calibration for this subgraph, so its ranges come "
                "from this one call, and later values beyond them saturate; calibrate the model "
                "on its `data` with `tunemill run`",
                stacklevel=1,
            )
        return calibration, not stored

    def miss(self, run: Run, signature: Signature, call: Example) -> str | None:
        """How the answer to one call falls short of the quality, if it does."""
        keep = (self.quality or QualityConfig()).keep
        found = Comparison(signature).of(run, [call])
        if found.fault or 1 - found.quality <= _ONE_CALL_FACTOR * (1 - keep):
            return found.fault
        output = found.least_similar
        return f"{output.name} has a cosine of {found.quality:.4g} with PyTorch's, under {keep:g}"

    @cached_property
    def _stored(self) -> list[Calibration]:
        found = map(Calibration.read, sorted(self.folder.glob("*.json")))
        asked = (each for each in found if each.precision == self.precision)
        return sorted(asked, key=lambda each: not each.is_real)


def signature_of(call: Example, names: Sequence[str]) -> Signature:
    """The inputs' names matter: an `attention_mask` keeps padded positions out of the quality."""

    def described(name: str, array: np.ndarray) -> TensorInfo:
        return TensorInfo(name=name, shape=array.shape, dtype=array.dtype.name)

    return Signature(
        parameters=(),
        returns=Tree(kind="tuple"),
        inputs=tuple(map(described, names, call.inputs)),
        outputs=tuple(described(f"output {at}", each) for at, each in enumerate(call.outputs)),
    )
