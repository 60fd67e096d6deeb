"""Finds a stored calibration's layers in another trace of the same model, by their weights.

TorchDynamo makes other graphs of a model than `torch.export` does, with other names for the layers.
"""

from collections import Counter
from collections.abc import Iterable

from tunemill.calibrate.model import InterpretedModel
from tunemill.extract.calibration import Calibration, LayerChoice
from tunemill.extract.layers import Layer
from tunemill.support.records import digest

_SAMPLES_PER_AXIS = 64


def with_identities(calibration: Calibration, model: InterpretedModel) -> Calibration:
    layers = {
        name: calibration.layers[name].model_copy(update={"identity": identity})
        for name, identity in _identities(model).items()
    }
    return calibration.model_copy(update={"layers": layers})


def reused(stored: Iterable[Calibration], model: InterpretedModel) -> Calibration | None:
    """The first that knows all of the model's layers with weights, under their names here."""
    identities = _identities(model)
    weighted = [identities[name] for name, call in model.layers.items() if call.layer.weight]
    for calibration in stored if weighted else ():
        known = {choice.identity: choice for choice in calibration.layers.values()}
        if not all(identity in known for identity in weighted):
            continue
        layers = {name: known[each] for name, each in identities.items() if each in known}
        if not any(_has_more_rows(model.layers[name].layer, layers[name]) for name in layers):
            return calibration.model_copy(update={"layers": layers})
    return None


def _has_more_rows(layer: Layer, stored: LayerChoice) -> bool:
    """It should then multiply in int8, for which the stored calibration has no scales."""
    return (
        stored.type == "int8 weights" and not layer.tied and layer.options("int8")[0].type == "int8"
    )


def _identities(model: InterpretedModel) -> dict[str, str]:
    """A digest of each layer's weights. One without any is known by the layer before it."""
    identities, last = {}, ""
    uses: Counter[str] = Counter()
    for name, call in model.layers.items():
        if (weight := call.weight()) is not None:
            steps = (slice(None, None, max(size // _SAMPLES_PER_AXIS, 1)) for size in weight.shape)
            last = digest(repr(weight.shape).encode() + weight[tuple(steps)].tobytes())
        identities[name] = f"{last}+{uses[last]}"
        uses[last] += 1
    return identities
