"""The calls of a model without `data`: varied example inputs."""

import itertools
import logging
from collections.abc import Iterable, Iterator

import torch

from tunemill.bundle.dimensions import Sizes, sample_sizes
from tunemill.errors import TunemillError
from tunemill.examples.items import Item
from tunemill.examples.plan import MIN_EXAMPLES, Plan, Sides, unseen
from tunemill.examples.probe import Cost
from tunemill.export import references
from tunemill.export.check_sizes import resized
from tunemill.export.exported import Exported
from tunemill.models.build import seed_everything
from tunemill.models.calls import FlatModule, Tensors
from tunemill.models.sources.base import LoadedModel
from tunemill.models.variations import redrawn
from tunemill.runtime.tensors import to_numpy

CALLS = 48
"""Two thirds of them are for calibration."""
CALLS_PER_SAMPLE = 18
SHARE = 0.4
"""Of the limits on PyTorch's answers. More made-up inputs would show little more."""

log = logging.getLogger(__name__)


def plan_example_inputs(exported: Exported, loaded: LoadedModel, cost: Cost) -> Plan:
    signature = exported.info.signature
    supply = _varied(exported, loaded)
    if not signature.dimensions:
        return Plan(_split(map(_item, itertools.islice(supply, CALLS)), cost, SHARE))

    def at(all_sizes: Iterable[Sizes], count: int) -> Iterator[Item]:
        for sizes in itertools.islice(itertools.cycle(all_sizes), count):
            yield _item(resized([next(supply)], signature, sizes))

    samples = sample_sizes(signature.dimensions)
    # The scales must also hold at the positions that only the largest inputs reach.
    ends = [
        samples[0] | {each.name: size}
        for each in signature.dimensions
        if not each.is_leading
        for size in (each.max, each.min)
    ]
    # Each size comes three times in a row, so that both sides have it.
    thrice = [sizes for sizes in [samples[-1], *ends, *samples[:-1]] for _ in range(3)]
    return Plan(
        _split(at(thrice, CALLS), cost, SHARE),
        (_split(at([sizes], CALLS_PER_SAMPLE), cost, SHARE / len(samples)) for sizes in samples),
        [Item(case.inputs, "an example input") for case in exported.arrays()],
    )


def _split(items: Iterable[Item], cost: Cost, share: float) -> Sides:
    kept = cost.within(unseen(items, set()), share, MIN_EXAMPLES)
    return Sides([item for at, item in enumerate(kept) if at % 3 != 1], kept[1::3])


def _item(inputs: Tensors) -> Item:
    return Item(tuple(map(to_numpy, inputs)), "an example input")


def _varied(exported: Exported, loaded: LoadedModel) -> Iterator[Tensors]:
    """The source's own examples. Where it repeats one, values are drawn anew within its range."""
    signature, seed = exported.info.signature, exported.info.entry.seed
    call = loaded.example(0)
    first = tuple(signature.bind(call.args, call.kwargs))
    types = [(each.shape, each.dtype) for each in first]
    yield first
    redraws_integers = None
    for index in itertools.count(1):
        call = loaded.example(index)
        try:
            inputs = tuple(signature.bind(call.args, call.kwargs))
        except TunemillError:  # as when a plain number among the inputs is random
            inputs = first
        if references.identical(inputs, first) or [(x.shape, x.dtype) for x in inputs] != types:
            if redraws_integers is None:
                redraws_integers = _accepts_redrawn(FlatModule(loaded.module, signature), first)
            seed_everything(seed + index)
            inputs = tuple(
                redrawn(each) if redraws_integers or each.is_floating_point() else each
                for each in first
            )
        yield inputs


def _accepts_redrawn(module: FlatModule, first: Tensors) -> bool:
    """Integers may be offsets or lengths, which only make sense as they are."""
    try:
        runs = [references.run(module, tuple(map(redrawn, first))) for _ in range(3)]
    except Exception as error:  # a variation may be outside what the model accepts
        log.warning("integer inputs stay as they are, since the model raised %r", error)
        return False
    return not any(torch.isnan(output).any() for outputs in runs for output in outputs)
