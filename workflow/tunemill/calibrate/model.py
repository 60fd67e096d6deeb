"""An imported model that runs in any mix of number types, through the runtime of a bundle."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from tunemill.bundle.program import PROGRAM_FILE, Dynamic, Graph, Program
from tunemill.bundle.routes import Capacity, Routes
from tunemill.calibrate.interpreter import Interpreter, KernelCache
from tunemill.compile.constants import elements
from tunemill.examples.batching import Arrays
from tunemill.examples.user_metric import Run
from tunemill.extract.calibration import Calibration
from tunemill.extract.layers import Layer
from tunemill.extract.lowered import LoweredGraph
from tunemill.extract.stage import FusedGraph, fused_graph
from tunemill.extract.views import Buffer, View
from tunemill.importer.segments import RelaxSegment
from tunemill.runtime.calls import LoadedProgram
from tunemill.runtime.graph import LoadedGraph
from tunemill.runtime.program import joined
from tunemill.runtime.tensors import Array, to_numpy, to_torch
from tunemill.runtime.threads import use_threads
from tunemill.targets.target import Target

_MOST_PADDING = 3
"""A call goes to a program of up to this many times its own cost, so that few are built."""


@dataclass(frozen=True)
class LayerCall:
    layer: Layer
    segment: RelaxSegment
    fused: FusedGraph

    def weight(self) -> np.ndarray | None:
        if (view := self.layer.weight) is None:
            return None
        return elements(view, self.segment.weights()).reshape(view.shape)


InputObserver = Callable[[Sequence[LayerCall], np.ndarray], None]
"""Is given the layers that could read a tensor in int8, and its `values[position][channel]`."""


class InterpretedModel:
    def __init__(self, imported: Path, target: Target, threads: int) -> None:
        self._folder, self._target, self._threads = imported, target, threads
        self._program = Program.read(imported / PROGRAM_FILE)
        self.signature = self._program.signature
        self._cache = KernelCache(target)
        self._fused: dict[str, FusedGraph] = {}
        self._calibration: Calibration | None = None
        self._observe: InputObserver | None = None
        self._interpreters: dict[str, Interpreter] = {}
        self._previous: dict[str, Interpreter] = {}
        """They keep their packed weights alive for the next mix, which shares most of them."""

    @cached_property
    def calls(self) -> list[LayerCall]:
        """Of a dynamic model, those in the first sample's program and in the largest."""
        graphs = self._program.graphs
        if dynamic := self._program.dynamic:
            costs = [capacity.cost for capacity in dynamic.routes.capacities]
            graphs = [graphs[0], graphs[costs.index(max(costs))]]
        return self._calls_of(graphs)

    @cached_property
    def layers(self) -> dict[str, LayerCall]:
        """By name, the call with the most rows, which has every option that another has."""
        layers: dict[str, LayerCall] = {}
        for call in self.calls:
            known = layers.setdefault(call.layer.name, call)
            if call.layer.rows > known.layer.rows:
                layers[call.layer.name] = call
        return layers

    @cached_property
    def multiplications(self) -> dict[str, int]:
        """By layer, in one call of the model. A dynamic one is at its first sample."""
        program, counts = self._program, dict.fromkeys(self.layers, 0)
        for call in self._calls_of([program.graph] if program.graph else program.graphs):
            counts[call.layer.name] += call.layer.multiplications
        return counts

    def cost(self, inputs: Arrays) -> float:
        """Of a call, in multiplications."""
        if self._thinned.dynamic is None:
            return sum(self.multiplications.values())
        routes = self._thinned.dynamic.routes
        pieces = routes.pieces(self.signature.sizes_of([x.shape for x in inputs]))
        return sum(routes.capacities[piece.program].cost * piece.count for piece in pieces)

    def using(self, calibration: Calibration | None, observe: InputObserver | None = None) -> Run:
        """The model with these types, until the next use. None is float32, as `observe` needs."""
        self._calibration, self._observe = calibration, observe
        self._previous, self._interpreters = self._interpreters, {}
        return self._loaded.run

    @cached_property
    def _thinned(self) -> Program:
        dynamic = self._program.dynamic
        return self._program.model_copy(update={"dynamic": dynamic and _few_programs(dynamic)})

    @cached_property
    def _loaded(self) -> LoadedProgram:
        def interpreted(name: str) -> Callable[..., list[Array]]:
            return partial(self._run_segment, name)

        runs = [LoadedGraph(each, self._folder, interpreted).run for each in self._thinned.graphs]
        return LoadedProgram(self.signature, joined(self._thinned, self._folder, runs))

    def _calls_of(self, graphs: Sequence[Graph]) -> list[LayerCall]:
        names = (step.name for graph in graphs for step in graph.steps if step.kind == "tvm")
        return [call for name in names for call in self._calls_in(name)]

    def _calls_in(self, name: str) -> list[LayerCall]:
        segment, fused = RelaxSegment(self._folder, name), self._fused_graph(name)
        return [LayerCall(layer, segment, fused) for layer in fused.layers]

    def _fused_graph(self, name: str) -> FusedGraph:
        if name not in self._fused:
            self._fused[name] = fused_graph(RelaxSegment(self._folder, name), self._target)
        return self._fused[name]

    def _run_segment(self, name: str, inputs: Sequence[Array], as_torch: bool) -> list[Array]:
        if name not in self._interpreters:
            fused = self._fused_graph(name)
            graph = _observable(fused) if self._observe else fused.lowered(self._calibration)
            self._interpreters[name] = Interpreter(
                graph, RelaxSegment(self._folder, name), self._cache
            )
        use_threads(self._threads)
        arrays = list(map(to_numpy, inputs)) if as_torch else inputs
        observer = self._observe and partial(_show, self._observe, _readers(self._calls_in(name)))
        outputs = self._interpreters[name].run(arrays, observer)
        return list(map(to_torch, outputs)) if as_torch else outputs


def _readers(calls: Sequence[LayerCall]) -> dict[Buffer, list[LayerCall]]:
    readers = defaultdict(list)
    for call in calls:
        if call.layer.input:
            readers[call.layer.input.buffer].append(call)
    return readers


def _show(
    observe: InputObserver, readers: dict[Buffer, list[LayerCall]], buffer: Buffer, data: np.ndarray
) -> None:
    if calls := readers.get(buffer):
        assert calls[0].layer.input is not None
        view = calls[0].layer.input.permute((1, 0))
        sizes = [size for size, _ in view.modes]
        strides = [4 * stride for _, stride in view.modes]
        values = np.ndarray(sizes, np.float32, data, 4 * view.offset, strides)
        observe(calls, values.reshape(view.shape))


def _observable(fused: FusedGraph) -> LoweredGraph:
    """In float32. Layers' inputs are lowered as outputs, or merged products would replace them."""
    buffers = dict.fromkeys(layer.input.buffer for layer in fused.layers if layer.input)
    outputs = [*fused.graph.outputs, *(View.whole(buffer, [buffer.size]) for buffer in buffers)]
    graph = replace(fused, graph=replace(fused.graph, outputs=outputs)).lowered(None)
    return graph.model_copy(update={"outputs": graph.outputs[: len(fused.graph.outputs)]})


def _few_programs(dynamic: Dynamic) -> Dynamic:
    """Padding never reaches a result, so a larger program can serve a smaller one's calls."""
    capacities, split = dynamic.routes.capacities, dynamic.routes.split

    def replaces(large: Capacity, small: Capacity) -> bool:
        return large.cost <= _MOST_PADDING * small.cost and all(
            name == split
            or (name in large.padded and size <= large.sizes[name])
            or (name not in small.padded and size == large.sizes[name])
            for name, size in small.sizes.items()
        )

    kept: list[int] = []
    for index in sorted(range(len(capacities)), key=lambda index: -capacities[index].cost):
        if not any(replaces(capacities[other], capacities[index]) for other in kept):
            kept.append(index)
    return Dynamic(
        graphs=tuple(dynamic.graphs[index] for index in kept),
        routes=Routes(capacities=tuple(capacities[index] for index in kept), split=split),
    )
