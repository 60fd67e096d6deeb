"""The extract stage."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from pathlib import Path

from tunemill.backends.spaces import task_of
from tunemill.extract import (
    elementwise,
    fusion,
    gathering,
    images,
    movement,
    products,
    recurrence,
    reductions,
)
from tunemill.extract.blocking import block_columns
from tunemill.extract.calibration import Calibration
from tunemill.extract.chaining import chain
from tunemill.extract.excitation import scale_weights
from tunemill.extract.graph import KernelGraph, Node
from tunemill.extract.layers import Layer, find_layers, name_layers
from tunemill.extract.lowered import (
    LOWERED_FILE,
    KernelCall,
    LoweredGraph,
    LoweredModel,
    Replacement,
)
from tunemill.extract.memory import placed_calls
from tunemill.extract.precision import apply_types
from tunemill.extract.repeats import share_repeated_kernels
from tunemill.extract.rewrites import Rewrite, apply_defaults, find_rewrites
from tunemill.extract.siblings import merge_siblings
from tunemill.extract.stock import stock_lowering
from tunemill.extract.walk import graph_of
from tunemill.importer.segments import RelaxSegment, tvm_segments
from tunemill.kernels.generic import Generic, Stock
from tunemill.kernels.tasks import Alternative, TaskList, TaskUse
from tunemill.targets.target import Space, Target

_RULES = {
    name: rule
    for module in (elementwise, movement, gathering, reductions, products, recurrence)
    for name, rule in module.RULES.items()
}
_FUSIONS = (
    fusion.fuse_chains,
    fusion.fuse_attention,
    fusion.fuse_epilogues,
    fusion.fuse_prologues,
    fusion.fuse_expansions,
)


def extract(
    imported: Path, target: Target, space: Space, out: Path, calibration: Calibration | None = None
) -> TaskList:
    """Write the lowered graphs into the folder `out`, and return the tasks to tune."""
    segments = tvm_segments(imported)
    graphs = {each.name: lower(each, target, space, (), calibration) for each in segments}
    LoweredModel(segments=graphs).write(out / LOWERED_FILE)
    tuned = [graphs[segment.name] for segment in segments if segment.gives_tasks]
    tasks = {id: task for graph in tuned for id, task in (graph.tasks | graph.other_tasks).items()}
    replacements = [each for graph in tuned for each in graph.replacements]
    calls = Counter(call.task for graph in tuned for call in graph.calls)
    others = Counter(c.task for each in replacements for c in each.calls if c.task not in calls)
    return TaskList(
        tasks=tuple(TaskUse(task=tasks[id], calls=count) for id, count in calls.items()),
        other_tasks=tuple(TaskUse(task=tasks[id], calls=count) for id, count in others.items()),
        alternatives=tuple(dict.fromkeys(each.alternative for each in replacements)),
        calls=tuple(call for graph in tuned for call in placed_calls(graph, target.threads > 1)),
    )


def lower(
    segment: RelaxSegment,
    target: Target,
    space: Space,
    unfused: Collection[int] = (),
    calibration: Calibration | None = None,
) -> LoweredGraph:
    """This chooses the backend. `unfused` are the `origins` of kernels that must stay apart."""
    if space == "stock" or target.cpu is None:  # the cpu backend has nothing for a GPU
        return _stored(graph_of(stock_lowering(segment.module()), segment, {}, Stock), target, {})
    return fused_graph(segment, target, unfused).lowered(calibration)


@dataclass(frozen=True)
class FusedGraph:
    """A segment's kernels in float32, before each layer is given its number type."""

    graph: KernelGraph
    names: dict[int, str]
    """Of the layers, by their `origins`."""
    target: Target
    buffers: int
    """How many the graph has allocated."""
    segment: RelaxSegment

    @cached_property
    def layers(self) -> list[Layer]:
        assert self.target.cpu is not None
        return find_layers(self.graph, self.names, self.target.cpu, self.segment.weights())

    def lowered(self, calibration: Calibration | None) -> LoweredGraph:
        graph = replace(self.graph, nodes=list(self.graph.nodes), numbers=count(self.buffers))
        if calibration is not None:
            apply_types(graph, self.layers, calibration)
        _rewrite(graph, (fusion.merge_axes, merge_siblings))
        assert self.target.cpu is not None
        # The others pack weights in their own ways, and a dynamic model stores one for all sizes.
        finders = [scale_weights, *([] if self.segment.is_dynamic else [chain, block_columns])]
        rewrites = apply_defaults(graph, find_rewrites(graph, finders, self.target.cpu))
        return _stored(graph, self.target, share_repeated_kernels(graph), rewrites)


def fused_graph(segment: RelaxSegment, target: Target, unfused: Collection[int] = ()) -> FusedGraph:
    assert target.cpu is not None
    graph = graph_of(segment.module(), segment, _RULES | images.rules(target.cpu.lanes), Generic)
    graph.nodes = [
        replace(node, origins=frozenset({place}), fuses=place not in unfused)
        for place, node in enumerate(graph.nodes)
    ]
    names = name_layers(graph, segment.name)
    _rewrite(graph, _FUSIONS)
    return FusedGraph(graph, names, target, next(graph.numbers), segment)


def _rewrite(graph: KernelGraph, passes: Iterable[Callable[[KernelGraph], None]]) -> None:
    for rewrite in passes:
        rewrite(graph)
        graph.prune()


def _stored(
    graph: KernelGraph,
    target: Target,
    equivalents: dict[str, tuple[str, ...]],
    rewrites: Sequence[Rewrite] = (),
) -> LoweredGraph:
    places = {node: place for place, node in enumerate(graph.nodes)}
    rewrites = [each for each in rewrites if places.keys() >= set(each.old)]
    kernels = dict.fromkeys(node.kernel for node in graph.nodes)
    others = dict.fromkeys(node.kernel for each in rewrites for node in each.new)
    tasks = {kernel: task_of(kernel, target) for kernel in kernels | others}

    def call(node: Node) -> KernelCall:
        return KernelCall(
            task=tasks[node.kernel].id,
            inputs=tuple(node.views),
            operands=len(node.operands),
            outputs=node.outputs,
            modules=node.modules,
            origins=tuple(sorted(node.origins)),
        )

    def replacement(rewrite: Rewrite) -> Replacement:
        old, new = (tuple(tasks[n.kernel].id for n in each) for each in (rewrite.old, rewrite.new))
        return Replacement(
            alternative=Alternative(name=rewrite.name, default=old, other=new),
            places=tuple(places[node] for node in rewrite.old),
            calls=tuple(map(call, rewrite.new)),
        )

    return LoweredGraph(
        inputs=tuple(graph.inputs),
        calls=tuple(map(call, graph.nodes)),
        outputs=tuple(graph.outputs),
        tasks={tasks[kernel].id: tasks[kernel] for kernel in kernels},
        equivalents=equivalents,
        replacements=tuple(map(replacement, rewrites)),
        other_tasks={tasks[kernel].id: tasks[kernel] for kernel in others if kernel not in kernels},
    )
