"""Walking an expression without recursion: a fused chain is deeper than Python's stack allows."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

Node = TypeVar("Node", bound=Hashable)


def post_order(root: Node, operands: Callable[[Node], Iterable[Node]]) -> Iterator[Node]:
    """Each node once, after its operands, from left to right."""
    seen, path = {root}, [(root, iter(operands(root)))]
    while path:
        for operand in path[-1][1]:
            if operand not in seen:
                seen.add(operand)
                path.append((operand, iter(operands(operand))))
                break
        else:
            yield path.pop()[0]
