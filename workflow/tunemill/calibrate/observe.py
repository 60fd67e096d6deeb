"""Runs the model in float32 on the calibration examples, and gives each int8 tensor its scales."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from tunemill.calibrate.model import InterpretedModel, LayerCall
from tunemill.calibrate.scales import Reader, choose_scales
from tunemill.calibrate.statistics import ChannelStatistics
from tunemill.examples.batching import Arrays
from tunemill.extract.calibration import Scales, key_for


def observed_scales(model: InterpretedModel, examples: Iterable[Arrays]) -> dict[str, Scales]:
    # A tensor's channels may differ between a dynamic model's programs, so their number is a key.
    seen: dict[tuple[str, int], ChannelStatistics] = {}
    readers: dict[tuple[str, int], dict[str, LayerCall]] = defaultdict(dict)

    def observe(calls: Sequence[LayerCall], values: np.ndarray) -> None:
        call = model.layers.get(calls[0].layer.name, calls[0])
        key = str(call.layer.tensor), values.shape[1]
        if key not in seen:
            seen[key] = ChannelStatistics(values.shape[1])
        seen[key].add(values)
        readers[key] |= {call.layer.name: call for call in calls}

    run = model.using(None, observe)
    for inputs in examples:
        run(inputs)
    scales: dict[str, Scales] = {}
    for key in sorted(seen, key=lambda key: -seen[key].count):
        layers = [_reader(call, seen[key]) for call in readers[key].values()]
        scales[key_for(*key) if key[0] in scales else key[0]] = choose_scales(seen[key], layers)
    return dict(sorted(scales.items()))


def _reader(call: LayerCall, seen: ChannelStatistics) -> Reader:
    weight, instruction = call.weight(), call.layer.instruction("int8")
    assert weight is not None and instruction is not None
    return Reader(seen, weight, call.layer.channel_of_row, instruction.weight_limit)
