"""Elementwise expressions while the graph is still being fused."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from tunemill.lowering.views import View
from tunemill.schedules.expression import COSTLY, Expression, Step
from tunemill.schedules.rows import KEEP


@dataclass(frozen=True, eq=False)
class Term:
    op: str
    """What `Step.op` allows, or `softmax`, which stays whole so that attention can be found."""
    dtype: str
    args: tuple["Term", ...] = ()
    view: View | None = None
    value: str = ""

    @cached_property
    def size(self) -> int:
        """Its operations, counting shared ones at each use."""
        return 1 + sum(arg.size for arg in self.args)

    @cached_property
    def nesting(self) -> int:
        """The most transcendental functions that lie one inside another."""
        own = self.op in COSTLY or self.op == "softmax"
        return own + max((arg.nesting for arg in self.args), default=0)

    @cached_property
    def views(self) -> tuple[View, ...]:
        own = [self.view] if self.view else []
        return tuple(dict.fromkeys(own + [view for arg in self.args for view in arg.views]))

    def substitute(self, terms: dict[View, "Term"]) -> "Term":
        done: dict[Term, Term] = {}

        def visit(term: Term) -> Term:
            if term.view is not None:
                return terms.get(term.view, term)
            if term not in done:
                done[term] = replace(term, args=tuple(map(visit, term.args)))
            return done[term]

        return visit(self)

    def map_views(self, change: Callable[[View], View | None]) -> "Term | None":
        """None if `change` gives None for any view."""
        changed = {view: change(view) for view in self.views}
        terms = {view: read(new) for view, new in changed.items() if new is not None}
        return self.substitute(terms) if len(terms) == len(changed) else None

    def expression(self) -> Expression:
        """Its operands are `views`, in order."""
        steps: dict[Step, int] = {}
        numbers: dict[Term, int] = {}

        def number(term: Term) -> int:
            if term not in numbers:
                if term.op == "softmax":
                    numbers[term] = number(_softmax(term.args[0]))
                    return numbers[term]
                args = (
                    (self.views.index(term.view),) if term.view else tuple(map(number, term.args))
                )
                step = Step(op=term.op, dtype=term.dtype, args=args, value=term.value)
                numbers[term] = steps.setdefault(step, len(steps))
            return numbers[term]

        number(self)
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
    """Less its row's maximum, so that no exponential of it overflows."""
    return apply("subtract", x, apply("max", x))


def _softmax(x: Term) -> Term:
    powers = apply(KEEP, apply("exp", centered(x)))
    return apply("multiply", powers, apply("divide", number(1), apply("sum", powers)))
