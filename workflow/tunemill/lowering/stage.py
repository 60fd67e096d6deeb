"""The extract stage, and the lowering that compile repeats."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import tvm
from tvm import relax

from tunemill.frontend.segments import RelaxSegment, tvm_segments
from tunemill.lowering import fusion
from tunemill.lowering.graph import Graph, Node
from tunemill.lowering.siblings import merge_siblings
from tunemill.lowering.walk import graph_of, legalize
from tunemill.schedules.kernel import Kernel
from tunemill.schedules.spaces import task_of
from tunemill.target import Space, Target
from tunemill.tasks import Task, TaskList, TaskUse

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


def lower(segment: RelaxSegment, target: Target, space: Space) -> Lowered:
    module, cpu = segment.module(), target.cpu if space == "auto" else None
    if cpu is None:
        module = _stock_lowering(module)
    graph = graph_of(module, segment.weights(), segment.modules, cpu)
    if cpu is not None:
        for rewrite in _PASSES:
            rewrite(graph)
    known: dict[Kernel, Task] = {}
    tasks = {}
    for node in graph.nodes:
        kernel = node.kernel()
        if kernel not in known:
            known[kernel] = task_of(kernel, target)
        tasks[node] = known[kernel]
    return Lowered(graph, tasks)


def _stock_lowering(module: tvm.IRModule) -> tvm.IRModule:
    """TVM's own lowering. Import has already folded what depends on weights alone."""
    passes = [
        relax.transform.AnnotateTIROpPattern(),
        relax.transform.FuseOps(),
        relax.transform.FuseTIR(),
    ]
    return tvm.transform.Sequential(passes)(legalize(module))


def extract(imported: Path, target: Target, space: Space, out: Path) -> None:
    calls = [
        task
        for segment in tvm_segments(imported)
        if segment.gives_tasks
        for task in lower(segment, target, space).tasks.values()
    ]
    tasks, counts = {task.id: task for task in calls}, Counter(task.id for task in calls)
    TaskList(tasks=tuple(TaskUse(task=tasks[id], calls=counts[id]) for id in tasks)).write(out)
