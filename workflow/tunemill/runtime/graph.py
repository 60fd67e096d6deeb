"""Runs a graph's steps in order, and makes the checks that kernels cannot."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import tvm

from tunemill.bundle.program import Graph, Guard, Step
from tunemill.errors import TunemillError
from tunemill.runtime.tensors import Array, to_numpy, to_torch
from tunemill.runtime.tvm_step import TvmStep
from tunemill.runtime.weights import read_weights
from tunemill.targets.target import Target

FlatFunction = Callable[[Sequence[Any], bool], list[Any]]
"""Takes the inputs, and whether they are torch tensors or NumPy arrays. Returns the same kind."""

Instrument = Callable[[Step, FlatFunction], FlatFunction]
"""Gives what to call in place of a step's own function."""


class LoadedStep(Protocol):
    def run(self, inputs: Sequence[Any], as_torch: bool) -> list[Any]: ...


class LoadedGraph:
    def __init__(
        self,
        graph: Graph,
        bundle: Path,
        target: Target,
        threads: int,
        instrument: Instrument | None = None,
    ) -> None:
        self.steps = {step.name: _load(step, bundle, target, threads) for step in graph.steps}
        self._plan = []
        for step in graph.steps:
            run: FlatFunction = self.steps[step.name].run
            run = instrument(step, run) if instrument else run
            self._plan.append((run, step.inputs, step.outputs))
        self._empty_slots = [None] * (graph.slots - graph.inputs)
        self._outputs = graph.outputs
        self._guards = graph.guards
        self._needs_torch = any(step.kind == "torch" for step in graph.steps)
        self.run: FlatFunction = self._plan[0][0] if _is_one_tvm_step(graph) else self._run_steps

    def _run_steps(self, inputs: Sequence[Array], as_torch: bool) -> list[Array]:
        if self._needs_torch and not as_torch:
            return [to_numpy(output) for output in self.run(list(map(to_torch, inputs)), True)]
        slots: list[Any] = [*inputs, *self._empty_slots]
        for run, reads, writes in self._plan:
            outputs = run([slots[slot] for slot in reads], as_torch)
            for slot, output in zip(writes, outputs, strict=True):
                slots[slot] = output
        for guard in self._guards:
            value = slots[guard.slot]
            _check(guard, value.numpy() if as_torch else value)
        return [slots[slot] for slot in self._outputs]


class _Constants:
    """Outputs that do not depend on the inputs. Each call gets its own, to change as it likes."""

    def __init__(self, bundle: Path, name: str) -> None:
        self._arrays = read_weights(bundle, name)

    def run(self, inputs: Sequence[Any], as_torch: bool) -> list[Any]:
        copies = [array.copy() for array in self._arrays]
        return [to_torch(array) for array in copies] if as_torch else copies


def _is_one_tvm_step(graph: Graph) -> bool:
    """Then there is nothing to route, which for a small model is much of a call's cost."""
    steps = [(step.kind, step.inputs, step.outputs) for step in graph.steps]
    return not graph.guards and steps == [("tvm", tuple(range(graph.inputs)), graph.outputs)]


def _load(step: Step, bundle: Path, target: Target, threads: int) -> LoadedStep:
    if step.kind == "constants":
        return _Constants(bundle, step.name)
    if step.kind == "torch":
        from tunemill.runtime.torch_step import TorchStep

        return TorchStep(bundle, step.name)
    device = tvm.cuda() if target.tvm["kind"] == "cuda" else tvm.cpu()
    if not device.exist:
        raise TunemillError(f"the bundle {bundle} is for CUDA, and TVM finds no GPU; use one")
    return TvmStep(bundle, step.name, device, threads)


def _check(guard: Guard, value: np.ndarray) -> None:
    if guard.size is None:
        holds = value.all()
    else:
        holds = value.max() < guard.size and value.min() >= (-guard.size if guard.from_end else 0)
    if not holds:
        raise TunemillError(f"{guard.message}; check the inputs")
