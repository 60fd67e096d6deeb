"""Fold the constants of an int8 epilogue, so that it is one FMA for each tensor that it reads.

    ((sum * weight_scale + offset) * norm_scale + norm_shift + (skip - zero) * scale) / out_scale
    becomes  skip * a + (sum * b + c)

A shallow product takes only a few instructions for each vector, so each one here counts.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tunemill.extract import terms
from tunemill.extract.graph import KernelGraph
from tunemill.extract.terms import Term
from tunemill.extract.views import Computed, View

Constant = float | View
Linear = dict[Term | None, Constant]
"""The factor of each term. The key None has the constant part."""

_ON_NUMBERS: dict[str, Any] = {"add": np.add, "multiply": np.multiply, "divide": np.divide}


@dataclass
class Folder:
    graph: KernelGraph
    _folded: dict[Term, Term] = field(default_factory=dict)
    _linear: dict[Term, Linear] = field(default_factory=dict)

    def fold(self, term: Term) -> Term:
        if term not in self._folded:
            linear = dict(self._as_linear(term))
            total = _term(linear.pop(None)) if None in linear else None
            for part, factor in linear.items():
                assert part is not None
                if total is None:
                    total = part if factor == 1 else terms.apply("multiply", part, _term(factor))
                elif factor == 1:
                    total = terms.apply("add", part, total)
                else:
                    total = terms.apply("fma", part, _term(factor), total)
            assert total is not None
            self._folded[term] = total
        return self._folded[term]

    def _as_linear(self, term: Term) -> Linear:
        if term not in self._linear:
            self._linear[term] = self._combined(term) or {self._with_folded_args(term): 1.0}
        return self._linear[term]

    def _with_folded_args(self, term: Term) -> Term:
        if not term.args or _is_reduction(term):
            return term
        return Term(term.op, term.dtype, tuple(map(self.fold, term.args)), value=term.value)

    def _combined(self, term: Term) -> Linear | None:
        if term.dtype != "float32":
            return None
        if term.op == "constant":
            return {None: float(term.value)}
        if term.view is not None:
            return {None: term.view} if term.view.is_constant else None
        if term.op not in ("add", "subtract", "multiply", "divide") or _is_reduction(term):
            return None
        a, b = map(self._as_linear, term.args)
        if term.op == "subtract":
            b = {part: self._compute("multiply", factor, -1.0) for part, factor in b.items()}
        if term.op in ("add", "subtract"):
            return a | {x: self._compute("add", a[x], b[x]) if x in a else b[x] for x in b}
        if term.op == "multiply" and list(a) == [None]:
            a, b = b, a
        if list(b) != [None]:
            return None
        return {part: self._compute(term.op, factor, b[None]) for part, factor in a.items()}

    def _compute(self, op: Any, a: Constant, b: Constant) -> Constant:
        views = [each for each in (a, b) if isinstance(each, View)]
        if not views:
            with np.errstate(all="ignore"):
                return float(_ON_NUMBERS[op](a, b))
        if op == "multiply" and 1 in (a, b):
            return views[0]
        shape = views[0].shape
        varies = [any(step for v in views for _, step in v.axes[i]) for i in range(len(shape))]
        compact = [size if moves else 1 for size, moves in zip(shape, varies, strict=True)]

        def part(value: Constant) -> View:
            if not isinstance(value, View):
                return self.graph.constant(np.array(value, np.float32)).broadcast(compact)
            axes = (axis if moves else () for axis, moves in zip(value.axes, varies, strict=True))
            return View(value.buffer, value.offset, tuple(axes))

        source = Computed(op, (part(a), part(b)))
        return self.graph.allocate(compact, "float32", source).broadcast(shape)


def _term(value: Constant) -> Term:
    return terms.read(value) if isinstance(value, View) else terms.number(value)


def _is_reduction(term: Term) -> bool:
    """These stay as they are, since the rows family recognizes means by their form."""
    return term.op in ("sum", "max", "softmax") or term.args[0].op == "sum"
