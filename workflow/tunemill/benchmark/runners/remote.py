"""A bundle on a device behind RPC. The device's own clock times it, without the transfers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm.runtime.vm import VirtualMachine

from tunemill.benchmark.precision import reduced_precision
from tunemill.benchmark.runners.base import Engine, RunnerSpec, Settings, size_of
from tunemill.bundle.manifest import library_file, verify_bundle
from tunemill.bundle.program import Dynamic, Graph
from tunemill.bundle.structure import Signature
from tunemill.bundle.weights import map_weights
from tunemill.errors import ModelError
from tunemill.runtime.dispatch import Dispatcher
from tunemill.timing.device import RemoteDevice
from tunemill.timing.kernel_timers import Evaluator


class RemoteEngine(Engine):
    def __init__(self, spec: RunnerSpec, device: RemoteDevice, graph: Graph | None) -> None:
        self._bundle, self._device = spec.bundle_folder, device
        self.precision = reduced_precision(self._bundle)
        self.size_bytes = size_of(self._bundle.rglob("*"))
        steps = [step for step in graph.steps if step.kind != "constants"] if graph else []
        if graph is None or [step.kind for step in steps] != ["tvm"]:
            raise ModelError("skipped", "part of the model stays in PyTorch, which RPC cannot run")
        self._graph, self._step = graph, steps[0]
        self._constants: dict[int, np.ndarray] = {}
        for step in graph.steps:
            if step.kind == "constants":
                arrays = map_weights(self._bundle, step.name)
                self._constants |= zip(step.outputs, arrays, strict=True)
        self._slots: dict[int, np.ndarray] = {}
        self._session = None

    def bind(self, inputs: Sequence[np.ndarray]) -> Callable[[], Any]:
        self._slots = self._constants | dict(enumerate(inputs))
        return lambda: self._device.attempt(self._invoke)

    def time(self, call: Callable[[], Any], count: int) -> list[float]:
        evaluator, device = Evaluator(number=1, repeat=count, min_repeat_ms=0), self._device
        times_us = device.attempt(
            lambda: evaluator.bind(self._ready(), device.handle, ["main"], "invoke_stateful")()
        )
        return [each / 1000 for each in times_us]

    def _invoke(self) -> list[np.ndarray]:
        machine = self._ready()
        machine.invoke_stateful("main")
        outputs = [tensor.numpy() for tensor in machine.get_outputs("main")]
        slots = self._slots | dict(zip(self._step.outputs, outputs, strict=True))
        return [slots[slot] for slot in self._graph.outputs]

    def _ready(self) -> VirtualMachine:
        """The VM in the present session, with its inputs set."""
        device = self._device
        if self._session is not device.session:
            library = device.load_file(library_file(self._bundle, self._step.name))
            self._machine = VirtualMachine(library, device.handle)
            self._weights = self._upload_weights()
            self._session = device.session
        inputs = [device.tensor(self._slots[slot]) for slot in self._step.inputs]
        self._machine["set_input"]("main", *inputs, self._weights)
        return self._machine

    def _upload_weights(self) -> Any:
        """RPC cannot send a tuple of tensors, so the device builds one from its tensor cache."""
        remote = self._device.session.get_function
        weights = map_weights(self._bundle, self._step.name)
        store = remote("vm.builtin.tensor_cache.update")
        for index, array in enumerate(weights):
            store(f"weight_{index}", self._device.tensor(array), True)
        together = remote("vm.builtin.param_array_from_cache")("weight", len(weights))
        remote("vm.builtin.tensor_cache.clear")()
        return together


class DynamicRemoteEngine(RemoteEngine):
    """Calls are padded here and run there. Only a sample, which needs no padding, is timed."""

    def __init__(
        self, spec: RunnerSpec, device: RemoteDevice, signature: Signature, dynamic: Dynamic
    ) -> None:
        self._engine = functools.partial(RemoteEngine, spec, device)
        self._graphs = dynamic.graphs
        [piece] = dynamic.routes.pieces(signature.sizes_of([x.shape for x in spec.inputs]))
        self._sample = piece.program
        super().__init__(spec, device, self._graphs[self._sample])
        runs = [functools.partial(self._run_program, index) for index in range(len(self._graphs))]
        self._dispatcher = Dispatcher(signature, dynamic.routes, runs)

    def run(self, inputs: Sequence[np.ndarray]) -> Sequence[Any]:
        return self._dispatcher.run(inputs, False)

    def _run_program(self, index: int, inputs: Sequence[np.ndarray], as_torch: bool) -> list[Any]:
        """Each engine has its own weights on the device, so only the sample's engine is kept."""
        run = super().run if index == self._sample else self._engine(self._graphs[index]).run
        return list(run(inputs))


def settings(spec: RunnerSpec, device: RemoteDevice) -> Settings:
    program = verify_bundle(spec.bundle_folder).program
    if dynamic := program.dynamic:
        return {"bundle": lambda: DynamicRemoteEngine(spec, device, program.signature, dynamic)}
    return {"bundle": lambda: RemoteEngine(spec, device, program.graph)}
