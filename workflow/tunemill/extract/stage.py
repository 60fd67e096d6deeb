"""The extract stage, and the lowering that compile repeats."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from tunemill.backends.spaces import task_of
from tunemill.extract import fusion
from tunemill.extract.graph import Graph, Node
from tunemill.extract.repeats import share_repeated_kernels
from tunemill.extract.siblings import merge_siblings
from tunemill.extract.stock import stock_lowering
from tunemill.extract.walk import graph_of
from tunemill.importer.segments import RelaxSegment, tvm_segments
from tunemill.kernels.kernel import Kernel
from tunemill.kernels.tasks import Task, TaskList, TaskUse
from tunemill.support.records import Record
from tunemill.targets.target import Space, Target

_PASSES = (
    fusion.fuse_chains,
    fusion.fuse_attention,
    fusion.fuse_epilogues,
    fusion.fuse_prologues,
    fusion.fuse_expansions,
    fusion.merge_axes,
    merge_siblings,
)


@dataclass(frozen=True)
class Lowered:
    graph: Graph
    tasks: dict[Node, Task]
    equivalents: dict[Node, Task]
    """For a step of an unrolled loop, the task with its offsets built in. Its records fit."""


def lower(
    segment: RelaxSegment, target: Target, space: Space, unfused: Collection[int] = ()
) -> Lowered:
    """`unfused` are the `origins` of the kernels that must stay on their own."""
    module, cpu = segment.module(), target.cpu if space == "auto" else None
    if cpu is None:
        module = stock_lowering(module)
    graph = graph_of(module, segment.weights(), segment.modules, cpu)
    replaced = {}
    if cpu is not None:
        for place, node in enumerate(graph.nodes):
            node.origins, node.fuses = {place}, place not in unfused
        for rewrite in _PASSES:
            rewrite(graph)
        replaced = share_repeated_kernels(graph)
    known: dict[Kernel, Task] = {}
    tasks = {}
    for node in graph.nodes:
        kernel = node.kernel()
        if kernel not in known:
            known[kernel] = task_of(kernel, target)
        tasks[node] = known[kernel]
    return Lowered(graph, tasks, {node: task_of(each, target) for node, each in replaced.items()})


class LoweredModel(Record):
    FORMAT = "tunemill-lowered"

    space: Space


def extract(imported: Path, target: Target, space: Space, out: Path) -> TaskList:
    LoweredModel(space=space).write(out / "graphs.json")
    calls = [
        task
        for segment in tvm_segments(imported)
        if segment.gives_tasks
        for task in lower(segment, target, space).tasks.values()
    ]
    tasks, counts = {task.id: task for task in calls}, Counter(task.id for task in calls)
    return TaskList(tasks=tuple(TaskUse(task=tasks[id], calls=counts[id]) for id in tasks))
