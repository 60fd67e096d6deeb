"""`torch.compile` with Inductor."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tunemill.benchmark.runners.base import Engine, RunnerSpec, Settings
from tunemill.benchmark.runners.eager import TorchEngine, load_module
from tunemill.benchmark.runners.torch_bfloat16 import CONVERSIONS, has_bfloat16
from tunemill.benchmark.serving.runtimes.pytorch import compiled


def _option_sets(spec: RunnerSpec) -> dict[str, Sequence[str]]:
    """An option can also slow a model down, so the plain set-up always takes part."""
    return {", ".join(["freezing", *each]): each for each in ((), spec.inductor_options)}


def _engine(
    spec: RunnerSpec, options: Sequence[str], convert: Callable[..., Any] | None = None
) -> Engine:
    module = convert(load_module(spec), spec) if convert else load_module(spec)
    function = compiled(module, spec.on_gpu, options)
    engine = TorchEngine(function, spec.on_gpu, inductor_options=options)
    engine.describe(module)
    return engine


def settings(spec: RunnerSpec) -> Settings:
    sets = _option_sets(spec)
    return {name: functools.partial(_engine, spec, options) for name, options in sets.items()}


def reduced_settings(spec: RunnerSpec) -> list[Settings]:
    if not has_bfloat16(spec):
        return []
    return [
        {
            f"{name}, {conversion}": functools.partial(_engine, spec, options, convert)
            for conversion, convert in CONVERSIONS.items()
        }
        for name, options in _option_sets(spec).items()
    ]
