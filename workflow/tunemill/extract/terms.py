"""Elementwise expressions while the graph is still being fused."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property
from operator import attrgetter

from tunemill.extract.views import View
from tunemill.kernels.expression import COSTLY, Expression, ExpressionStep
from tunemill.kernels.rows import KEEP
from tunemill.support.traversal import post_order


@dataclass(eq=False)
class Term:
    op: str
    """As `ExpressionStep.op`, or `softmax`, which stays whole so that attention can be found."""
    dtype: str
    args: tuple["Term", ...] = ()
    view: View | None = None
    value: str = ""
    size: int = field(init=False)
    """The number of its operations, counting shared ones at each use."""
    nesting: int = field(init=False)
    """The most transcendental functions that lie one inside another."""

    def __post_init__(self) -> None:
        own = self.op in COSTLY or self.op == "softmax"
        self.size = 1 + sum(arg.size for arg in self.args)
        self.nesting = own + max((arg.nesting for arg in self.args), default=0)

    @cached_property
    def views(self) -> tuple[View, ...]:
        parts = post_order(self, attrgetter("args"))
        return tuple(dict.fromkeys(term.view for term in parts if term.view))

    def substitute(self, terms: dict[View, "Term"]) -> "Term":
        done: dict[Term, Term] = {}
        for term in post_order(self, attrgetter("args")):
            if term.view is not None:
                done[term] = terms.get(term.view, term)
            else:
                args = tuple(done[arg] for arg in term.args)
                done[term] = Term(term.op, term.dtype, args, value=term.value)
        return done[self]

    def rewritten(self, change: Callable[["Term"], "Term"]) -> "Term":
        """With each of its parts changed, from the innermost."""
        done: dict[Term, Term] = {}
        for term in post_order(self, attrgetter("args")):
            args = tuple(done[arg] for arg in term.args)
            done[term] = change(Term(term.op, term.dtype, args, term.view, term.value))
        return done[self]

    def map_views(self, change: Callable[[View], View | None]) -> "Term | None":
        """None if `change` gives None for any view."""
        changed = {view: change(view) for view in self.views}
        terms = {view: read(new) for view, new in changed.items() if new is not None}
        return self.substitute(terms) if len(terms) == len(changed) else None

    def expression(self) -> Expression:
        """Its operands are `views`, in order."""
        steps: dict[ExpressionStep, int] = {}
        numbers: dict[Term, int] = {}

        @cache
        def operands(term: Term) -> tuple[Term, ...]:
            return (_softmax(term.args[0]),) if term.op == "softmax" else term.args

        for term in post_order(self, operands):
            args = tuple(numbers[operand] for operand in operands(term))
            if term.op == "softmax":
                numbers[term] = args[0]
                continue
            args = (self.views.index(term.view),) if term.view else args
            step = ExpressionStep(op=term.op, dtype=term.dtype, args=args, value=term.value)
            numbers[term] = steps.setdefault(step, len(steps))
        return Expression(steps=tuple(steps), operands=tuple(view.access() for view in self.views))


def read(view: View) -> Term:
    return Term("operand", view.dtype, view=view)


def result(dtype: str = "float32") -> Term:
    """What a kernel has computed before its epilogue."""
    return Term("result", dtype)


def number(value: float, dtype: str = "float32") -> Term:
    return Term("constant", dtype, value=repr(float(value) if "float" in dtype else int(value)))


def apply(op: str, *args: Term) -> Term:
    """An operation whose type is its first argument's."""
    return Term(op, args[0].dtype, args)


def mean(x: Term, length: int) -> Term:
    return apply("multiply", apply("sum", x), number(1 / length))


def centered(x: Term) -> Term:
    """`x` minus its row's maximum, so that no exponential of it overflows."""
    return apply("subtract", x, apply("max", x))


def _softmax(x: Term) -> Term:
    powers = apply(KEEP, apply("exp", centered(x)))
    return apply("multiply", powers, apply("divide", number(1), apply("sum", powers)))
