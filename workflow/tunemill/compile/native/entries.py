"""What a library offers: the whole model, or each TVM step for Python to call between the rest."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from tunemill.bundle.dimensions import Dimension
from tunemill.bundle.kernels import Argument
from tunemill.bundle.program import Graph, Program, Step
from tunemill.bundle.routes import Capacity, Routes
from tunemill.compile.native.plan import CompiledSegment, Plan, plan_graph

_STATIC = Routes(capacities=(Capacity(sizes={}, padded=(), is_sample=True, cost=1),), split=None)


@dataclass(frozen=True)
class Entry:
    name: str
    input_names: list[str]
    output_names: list[str]
    plans: list[Plan]
    """One for each of the capacities in `routes`."""
    routes: Routes = _STATIC
    dimensions: tuple[Dimension, ...] = ()


def model_entry(program: Program, segments: Mapping[str, CompiledSegment], bundle: Path) -> Entry:
    signature, routes = program.signature, program.dynamic.routes if program.dynamic else _STATIC
    plans = []
    for graph, capacity in zip(program.graphs, routes.capacities, strict=True):
        pairs = zip(signature.input_shapes(capacity.sizes), signature.inputs, strict=True)
        inputs = [Argument(shape=shape, dtype=info.dtype) for shape, info in pairs]
        inputs += [Argument(shape=(), dtype=dtype) for _, dtype in capacity.scalars]
        plans.append(plan_graph(graph, inputs, segments, bundle))
    names = ([info.name for info in infos] for infos in (signature.inputs, signature.outputs))
    return Entry("model", next(names), next(names), plans, routes, signature.dimensions)


def step_entry(segment: CompiledSegment, bundle: Path) -> Entry:
    inputs = [Argument(shape=view.shape, dtype=view.dtype) for view in segment.graph.inputs]
    slots = tuple(range(len(inputs) + len(segment.graph.outputs)))
    reads, writes = slots[: len(inputs)], slots[len(inputs) :]
    step = Step(name=segment.name, kind="tvm", inputs=reads, outputs=writes)
    graph = Graph(inputs=len(inputs), slots=len(slots), steps=(step,), outputs=writes)
    names = [f"{slot} of {segment.name}" for slot in slots]
    plan = plan_graph(graph, inputs, {segment.name: segment}, bundle)
    return Entry(segment.name, names[: len(inputs)], names[len(inputs) :], [plan])
