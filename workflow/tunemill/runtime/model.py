"""A loaded bundle."""

import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tvm.runtime.vm import VirtualMachine

from tunemill.bundle.manifest import verify_bundle
from tunemill.bundle.program import Program
from tunemill.bundle.structure import TensorInfo
from tunemill.errors import TunemillError
from tunemill.runtime.dispatch import Dispatcher
from tunemill.runtime.graph import FlatFunction, Instrument, LoadedGraph
from tunemill.runtime.tensors import Array, dtype_name, to_torch
from tunemill.runtime.threads import default_threads
from tunemill.targets.instructions import why_not_here


class LoadedProgram:
    """Checks a call's inputs, and hands them to the right ones of a program's graphs."""

    def __init__(self, program: Program, folder: Path, runs: Sequence[FlatFunction]) -> None:
        self.signature = program.signature
        inputs, parameters = self.signature.inputs, self.signature.parameters
        self._expected = [(i, info.shape, np.dtype(info.dtype)) for i, info in enumerate(inputs)]
        self._result = self.signature.result
        # When each parameter is one required tensor, a positional call is flat as it stands.
        is_flat = all(each.tree.kind == "tensor" and not each.optional for each in parameters)
        self._flat_arguments = len(parameters) if is_flat else None
        self._run: FlatFunction
        if program.dynamic:
            self._run = Dispatcher(self.signature, program.dynamic.routes, runs).run
        elif program.graph:
            self._run = runs[0]
        else:
            from tunemill.runtime.dynamo import DynamoModel

            self._run = DynamoModel(folder, program, runs).run

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_flat = not kwargs and len(args) == self._flat_arguments
        return self._result(self.run(args if is_flat else self.signature.bind(args, kwargs)))

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """Flat inputs to flat outputs, which are torch tensors if any input is one."""
        if len(inputs) != len(self._expected):
            names = ", ".join(info.name for info in self.signature.inputs)
            raise TunemillError(f"{len(inputs)} inputs were given; the model takes ({names})")
        for position, shape, dtype in self._expected:
            value = inputs[position]
            if type(value) is not np.ndarray or value.shape != shape or value.dtype is not dtype:
                return self._run_any(inputs)
        return self._run(inputs, False)

    def _run_any(self, inputs: Sequence[Array]) -> list[Array]:
        values = list(map(_checked, inputs, self.signature.inputs))
        if not self.signature.dimensions:  # else the dispatcher checks them
            for value, info in zip(values, self.signature.inputs, strict=True):
                if value.shape != info.shape:
                    raise TunemillError(
                        f"the input {info.name} has shape {tuple(value.shape)}, and the bundle "
                        f"takes only {info.shape}; pad or resize it, or compile one for that shape"
                    )
        if all(isinstance(value, np.ndarray) for value in values):
            return self._run(values, False)
        tensors = [to_torch(value) if isinstance(value, np.ndarray) else value for value in values]
        devices = [tensor.device for tensor in tensors if not tensor.is_cpu]
        if not devices:
            return self._run(tensors, True)
        outputs = self._run([tensor.cpu() for tensor in tensors], True)
        return [output.to(devices[0]) for output in outputs]


class Model(LoadedProgram):
    """Call it as you would the PyTorch model, from as many threads as you like."""

    def __init__(
        self, bundle: Path, threads: int | None = None, instrument: Instrument | None = None
    ) -> None:
        if threads is not None and threads < 1:
            raise TunemillError(f"threads is {threads}; give 1 or more")
        self.manifest = verify_bundle(bundle)
        program, target = self.manifest.program, self.manifest.target
        if obstacle := why_not_here(target):
            raise TunemillError(f"the bundle {bundle} {obstacle}; compile it for this machine")
        needs_torch = not program.graph or any(step.kind == "torch" for step in program.steps)
        if needs_torch and importlib.util.find_spec("torch") is None:
            raise TunemillError(f"part of the bundle {bundle} runs in PyTorch; install torch")

        self.threads = threads or default_threads(target)
        self._graphs = [
            LoadedGraph(each, bundle, target, self.threads, instrument) for each in program.graphs
        ]
        super().__init__(program, bundle, [graph.run for graph in self._graphs])

    @property
    def machines(self) -> dict[str, VirtualMachine]:
        """The calling thread's virtual machine for each TVM segment, for instruments."""
        steps = (item for graph in self._graphs for item in graph.tvm_steps.items())
        return {name: step.machine for name, step in steps}


def _checked(value: Any, info: TensorInfo) -> Array:
    torch = sys.modules.get("torch")
    if isinstance(value, np.ndarray):
        value = np.asarray(value)
    elif torch is None or not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        raise TunemillError(
            f"the input {info.name} is a {type(value).__name__}; "
            "give a NumPy array or a dense torch tensor"
        )
    if dtype_name(value.dtype) != info.dtype:
        raise TunemillError(
            f"the input {info.name} has dtype {dtype_name(value.dtype)}; convert it to {info.dtype}"
        )
    return value
