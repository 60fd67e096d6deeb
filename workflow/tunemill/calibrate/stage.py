"""The calibrate stage."""

import logging
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from tunemill.calibrate import judge
from tunemill.calibrate.judge import Judge
from tunemill.calibrate.lossless import lossless_types
from tunemill.calibrate.mix import Mixer
from tunemill.calibrate.model import InterpretedModel
from tunemill.calibrate.observe import observed_scales
from tunemill.calibrate.reuse import with_identities
from tunemill.config.quality import Precision, QualityConfig
from tunemill.examples.store import Example, Examples
from tunemill.extract.calibration import Calibration, LayerChoice
from tunemill.targets.target import Space, Target

_LOG = logging.getLogger(__name__)

# Work is bounded by multiplications and not by the clock, so that any machine finds the same mix.
_OBSERVING = 6e11
_JUDGING_ONE_MIX = 6e11
_RANKING = 2e12
_FEWEST_CALLS = 4
_MOST_PROBES = 8


def calibrate(
    imported: Path,
    target: Target,
    space: Space,
    precision: Precision,
    examples: Examples | None = None,
    quality: QualityConfig | None = None,
    threads: int = 1,
) -> Calibration:
    """With float32 as the `precision`, a layer takes bfloat16 only where that loses nothing."""
    model = InterpretedModel(imported, target, threads)
    if reason := why_only_float32(target, space):
        choice = LayerChoice(type="float32", reason=reason, multiplications=0)
        calibration = Calibration(precision=precision, layers={"every layer": choice})
    elif precision == "float32":
        calibration = lossless_types(model)
    else:
        assert examples is not None and quality is not None
        own = partial(judge.by_own_metric, examples, quality) if quality.function else None
        chosen = choose_types(model, examples.calibration, precision, quality, own)
        calibration = with_identities(chosen, model)
    log_choices(calibration)
    return calibration.model_copy(update={"is_real": bool(examples and examples.is_real)})


def why_only_float32(target: Target, space: Space) -> str | None:
    if target.is_gpu:
        return "a GPU target has no bfloat16 or int8 kernels"
    return "`space: stock` has no bfloat16 or int8 kernels" if space == "stock" else None


def choose_types(
    model: InterpretedModel,
    calls: Sequence[Example],
    precision: Precision,
    quality: QualityConfig,
    own_judge: Judge | None = None,
) -> Calibration:
    scales = {}
    if precision == "int8" and any(call.layer.tensor for call in model.layers.values()):
        observed = _within(_OBSERVING, model, calls, _FEWEST_CALLS)
        scales = observed_scales(model, (call.inputs for call in observed))
        _LOG.info("observed %d tensors in %d calls", len(scales), len(observed))
    judged = _within(_JUDGING_ONE_MIX, model, calls, _FEWEST_CALLS)
    probes = _within(_RANKING / max(len(model.layers), 1), model, calls[:_MOST_PROBES], 1)
    by_examples = partial(judge.by_examples, model.signature, judged, quality)
    return Mixer(model, precision, scales).fastest(own_judge or by_examples, probes)


def _within(
    multiplications: float, model: InterpretedModel, calls: Sequence[Example], fewest: int
) -> Sequence[Example]:
    """The first calls, which are a random sample."""
    for count, call in enumerate(calls):
        multiplications -= model.cost(call.inputs)
        if multiplications < 0 and count >= fewest:
            return calls[:count]
    return calls


def log_choices(calibration: Calibration) -> None:
    counts: Counter[str] = Counter()
    for name, choice in calibration.layers.items():
        _LOG.info("%s: %s (%s)", name, choice.type, choice.reason)
        counts[choice.type] += choice.multiplications
    for kind, count in (+counts).most_common():
        _LOG.info("%s: %.1f%% of the multiplications", kind, 100 * count / counts.total())
