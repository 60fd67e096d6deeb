"""The contract between the walk over a Relax function and the rules that lower its operators."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tvm import relax

from tunemill.extract.graph import Graph
from tunemill.extract.views import View
from tunemill.targets.target import Cpu


@dataclass(frozen=True)
class Site:
    """One call of a Relax operator."""

    graph: Graph
    cpu: Cpu
    call: relax.Call
    lower: Callable[[relax.Expr], Any]
    """Gives the view of a tensor, or the list of a tuple's views."""
    lower_call: Callable[[Callable[..., relax.Call], list[View]], View]
    """Has TVM legalize another operator, on these views."""

    @property
    def name(self) -> str:
        return self.call.op.name.rpartition(".")[2]

    @property
    def attrs(self) -> Any:
        return self.call.attrs

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.call)

    @property
    def dtype(self) -> str:
        return str(self.call.ty.dtype)

    def view(self, index: int) -> View:
        return self.lower(self.call.args[index])


Rule = Callable[[Site], View | None]
"""Adds an operator's kernels to the graph. None means "not mine": TVM then legalizes it."""


def shape_of(expression: relax.Expr) -> tuple[int, ...]:
    return tuple(int(size) for size in expression.ty.shape.values)


def float32_only(rule: Rule) -> Rule:
    def guarded(site: Site) -> View | None:
        types = {site.dtype, *(str(argument.ty.dtype) for argument in site.call.args)}
        return rule(site) if types == {"float32"} else None

    return guarded
