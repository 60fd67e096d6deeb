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
    for node in (node for node in graph.nodes if node.fuses and len(node.outputs) == 1):
        reader, *others = consumers[node.outputs[0]]
        if reader and reader.fuses and not others:
            yield node, reader


def are_float32(*nodes: Node) -> bool:
    """Whether they are fused kernels that read, multiply and write nothing narrower."""
    for node in nodes:
        if not isinstance(kernel := node.kernel, FusedKernel) or kernel.narrowed:
            return False
        types = {kernel.precision, kernel.epilogue.dtype, *(view.dtype for view in node.operands)}
        if types != {"float32"}:
            return False
    return True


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
