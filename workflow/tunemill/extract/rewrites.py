"""Other ways to compute a kernel and the one that feeds it, between which tuning chooses."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tunemill.extract.graph import KernelGraph, Node
from tunemill.kernels.kernel import FusedKernel
from tunemill.targets.target import Cpu


@dataclass(frozen=True)
class Rewrite:
    """`new` gives the output of the last of `old`, and runs in its place."""

    name: str
    old: tuple[Node, ...]
    new: tuple[Node, ...]
    is_default: bool = False


Finder = Callable[[KernelGraph, Node, Node, Cpu], Rewrite | None]
"""Is given a kernel, and the only one that reads its output."""


def find_rewrites(graph: KernelGraph, finders: Sequence[Finder], cpu: Cpu) -> list[Rewrite]:
    found = (find(graph, *pair, cpu) for pair in _pairs(graph) for find in finders)
    return [rewrite for rewrite in found if rewrite]


def _pairs(graph: KernelGraph) -> Iterator[tuple[Node, Node]]:
    consumers = graph.consumers()
    for node in filter(_can_change, graph.nodes):
        reader, *others = consumers[node.outputs[0]]
        if reader and not others and _can_change(reader):
            yield node, reader


def _can_change(node: Node) -> bool:
    kernel = node.kernel
    if not node.fuses or not isinstance(kernel, FusedKernel) or kernel.narrowed:
        return False
    types = {kernel.precision, kernel.epilogue.dtype, *(view.dtype for view in node.operands)}
    return types == {"float32"}


def apply_defaults(graph: KernelGraph, rewrites: Sequence[Rewrite]) -> list[Rewrite]:
    """Returns the rewrites of the resulting graph, among them the reverse of each applied one."""
    replaced: dict[Node, tuple[Node, ...]] = {}
    others = []
    for each in rewrites:
        if each.is_default and replaced.keys().isdisjoint(each.old):
            replaced |= dict.fromkeys(each.old, ()) | {each.old[-1]: each.new}
            each = Rewrite(f"no {each.name}", each.new, each.old)
        others.append(each)
    graph.nodes = [new for node in graph.nodes for new in replaced.get(node, (node,))]
    return others
