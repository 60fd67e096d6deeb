"""The extract stage."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from tunemill.backends.spaces import task_of
from tunemill.extract import elementwise, fusion, images, movement, products, reductions
from tunemill.extract.graph import KernelGraph
from tunemill.extract.lowered import LOWERED_FILE, KernelCall, LoweredGraph, LoweredModel
from tunemill.extract.repeats import share_repeated_kernels
from tunemill.extract.siblings import merge_siblings
from tunemill.extract.stock import stock_lowering
from tunemill.extract.walk import graph_of
from tunemill.importer.segments import RelaxSegment, tvm_segments
from tunemill.kernels.generic import Generic, Stock
from tunemill.kernels.tasks import TaskList, TaskUse
from tunemill.targets.target import Space, Target

_RULES = elementwise.RULES | movement.RULES | reductions.RULES | products.RULES
_PASSES = (
    fusion.fuse_chains,
    fusion.fuse_attention,
    fusion.fuse_epilogues,
    fusion.fuse_prologues,
    fusion.fuse_expansions,
    fusion.merge_axes,
    merge_siblings,
)


def extract(imported: Path, target: Target, space: Space, out: Path) -> TaskList:
    """Write the lowered graphs into the folder `out`, and return the tasks to tune."""
    segments = tvm_segments(imported)
    graphs = {segment.name: lower(segment, target, space) for segment in segments}
    LoweredModel(segments=graphs).write(out / LOWERED_FILE)
    tuned = [graphs[segment.name] for segment in segments if segment.gives_tasks]
    tasks = {id: task for graph in tuned for id, task in graph.tasks.items()}
    calls = Counter(call.task for graph in tuned for call in graph.calls)
    return TaskList(tasks=tuple(TaskUse(task=tasks[id], calls=calls[id]) for id in tasks))


def lower(
    segment: RelaxSegment, target: Target, space: Space, unfused: Collection[int] = ()
) -> LoweredGraph:
    """This chooses the backend. `unfused` are the `origins` of kernels that must stay apart."""
    if space == "stock" or target.cpu is None:  # the cpu backend has nothing for a GPU
        return _stored(graph_of(stock_lowering(segment.module()), segment, {}, Stock), target, {})
    graph = graph_of(segment.module(), segment, _RULES | images.rules(target.cpu.lanes), Generic)
    graph.nodes = [
        replace(node, origins=frozenset({place}), fuses=place not in unfused)
        for place, node in enumerate(graph.nodes)
    ]
    for rewrite in _PASSES:
        rewrite(graph)
        graph.prune()
    return _stored(graph, target, share_repeated_kernels(graph))


def _stored(
    graph: KernelGraph, target: Target, equivalents: dict[str, tuple[str, ...]]
) -> LoweredGraph:
    kernels = dict.fromkeys(node.kernel for node in graph.nodes)
    tasks = {kernel: task_of(kernel, target) for kernel in kernels}
    calls = (
        KernelCall(
            task=tasks[node.kernel].id,
            inputs=tuple(node.views),
            operands=len(node.operands),
            outputs=node.outputs,
            modules=node.modules,
            origins=tuple(sorted(node.origins)),
        )
        for node in graph.nodes
    )
    return LoweredGraph(
        inputs=tuple(graph.inputs),
        calls=tuple(calls),
        outputs=tuple(graph.outputs),
        tasks={task.id: task for task in tasks.values()},
        equivalents=equivalents,
    )
