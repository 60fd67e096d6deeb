"""Finds the fastest mix of number types that keeps the quality.

Every layer starts at its lowest option. If that misses, the moves of one layer to its next option
are ranked by the harm that each removes for the time that it adds. Bisection finds how many
are needed.
"""

import functools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import isqrt, prod

from tunemill.calibrate.judge import Judge, Judgement
from tunemill.calibrate.model import InterpretedModel
from tunemill.config.quality import Precision
from tunemill.examples.quality import Comparison
from tunemill.examples.store import Example
from tunemill.extract.calibration import Calibration, LayerChoice, LayerType, Scales
from tunemill.extract.layers import TIED, Layer, Option
from tunemill.extract.precision import table_type

_LOG = logging.getLogger(__name__)

_BYTES: dict[LayerType, tuple[int, int]] = {
    "int8": (1, 1),
    "int8 weights": (4, 1),
    "bfloat16": (2, 2),
    "bfloat16 weights": (4, 2),
    "float32": (4, 4),
}
"""Of a factor and of a stored weight. The time to multiply and to read are in proportion."""
_MULTIPLICATIONS_PER_WEIGHT = 16
"""As many as take the time of reading a weight from memory."""
_USUAL_NEXT_HARM = 0.01
"""bfloat16 rounds about ten times as finely as int8."""
_WORST_HARM = 1e6


@dataclass(frozen=True)
class _Move:
    layer: str
    level: int
    """The option that the layer leaves."""
    harm: float | None
    """The squared relative error of the outputs, with only this layer at that option, if it was
    measured."""


class Mixer:
    def __init__(
        self, model: InterpretedModel, precision: Precision, scales: Mapping[str, Scales]
    ) -> None:
        self._model, self._precision, self._scales = model, precision, dict(scales)
        self._options = {
            name: _options(call.layer, precision, scales) for name, call in model.layers.items()
        }
        self._movable = [name for name, options in self._options.items() if len(options) > 1]

    def fastest(self, judge: Judge, probes: Sequence[Example]) -> Calibration:
        """`probes` are the calls that each layer's harm is measured on."""
        moves: list[_Move] = []

        @functools.cache
        def judged(count: int) -> Judgement:
            judgement = judge(self._model.using(self._after(moves, count)))
            verdict = "enough" if judgement.is_enough else "not enough"
            _LOG.info("after %d moves the quality is %.6g: %s", count, judgement.quality, verdict)
            return judgement

        count = 0
        if not judged(0).is_enough:
            moves += self._ranked(probes)
            too_few, count = 0, len(moves)
            while count - too_few > 1:
                # A geometric mean: few moves are the usual answer, and the quickest mixes to try.
                middle = isqrt((too_few + 1) * count)
                too_few, count = (too_few, middle) if judged(middle).is_enough else (middle, count)
        return self._after(moves, count).model_copy(update={"quality": judged(count).quality})

    def _after(self, moves: Sequence[_Move], count: int) -> Calibration:
        chosen = {name: options[0] for name, options in self._options.items()}
        total = sum(move.harm or 0 for move in moves if move.level == 0) or 1
        for move in moves[:count]:
            left, taken = self._options[move.layer][move.level : move.level + 2]
            reason = "moved up to keep the quality"
            if move.harm is not None:
                share = min(move.harm / total, 1)
                reason += f": as {left.type} it caused {100 * share:.3g}% of the error"
            chosen[move.layer] = Option(taken.type, reason)
        return self._calibration(chosen)

    def _calibration(self, chosen: Mapping[str, Option]) -> Calibration:
        layers = {
            name: LayerChoice(
                type=option.type,
                reason=option.reason or "the lowest type that `precision` allows",
                multiplications=self._model.multiplications[name],
                tensor=self._model.layers[name].layer.tensor,
            )
            for name, option in chosen.items()
        }
        for name, choice in layers.items():
            layer = self._model.layers[name].layer
            if layer.tied and (kind := table_type(layer, layers)) != choice.type:
                layers[name] = choice.model_copy(update={"type": kind, "reason": TIED})
        used = {choice.tensor for choice in layers.values() if choice.type == "int8"}
        scales = {key: each for key, each in self._scales.items() if key.split("\n")[0] in used}
        return Calibration(precision=self._precision, layers=layers, scales=scales)

    def _ranked(self, probes: Sequence[Example]) -> list[_Move]:
        run = self._model.using(None)
        exact = [replace(call, outputs=tuple(run(call.inputs))) for call in probes]
        lowest = {name: self._harm(name, 0, exact) for name in self._movable}
        # Only a layer that does much harm at its lowest option can do any at its next.
        suspects = sorted(lowest, key=lambda name: -lowest[name])[: max(len(lowest) // 6, 4)]
        ranked = []
        for name, harm in lowest.items():
            layer, options = self._model.layers[name].layer, self._options[name]
            times = [_time(layer, self._model.multiplications[name], each) for each in options]
            rank = float("inf")
            for level in range(len(options) - 1):
                is_measured = level == 0 or name in suspects
                if level:
                    harm = (
                        self._harm(name, level, exact) if is_measured else harm * _USUAL_NEXT_HARM
                    )
                # A layer's moves stay in their order.
                rank = min(rank, harm / max(times[level + 1] - times[level], 1))
                ranked.append((rank, _Move(name, level, harm if is_measured else None)))
        return [move for _, move in sorted(ranked, key=lambda pair: -pair[0])]

    def _harm(self, name: str, level: int, exact: Sequence[Example]) -> float:
        run = self._model.using(self._calibration({name: self._options[name][level]}))
        found = Comparison(self._model.signature).of(run, exact)
        if found.fault:
            return _WORST_HARM
        errors = (x.relative_error**2 if x.is_float else 1 - x.similarity for x in found.outputs)
        return min(sum(errors), _WORST_HARM)


def _options(layer: Layer, precision: Precision, scales: Mapping[str, Scales]) -> list[Option]:
    options = layer.options(precision)
    if options[0].type != "int8" or layer.tensor in scales:
        return options
    unseen = "no calibration example reaches it with enough rows for int8"
    return [Option(option.type, unseen) for option in options[1:]]


def _time(layer: Layer, multiplications: int, option: Option) -> int:
    """A rough figure, in the time of an int8 multiplication."""
    factor_bytes, weight_bytes = _BYTES[option.type]
    weights = prod(layer.weight.shape) if layer.weight else 0
    return multiplications * factor_bytes + _MULTIPLICATIONS_PER_WEIGHT * weights * weight_bytes
