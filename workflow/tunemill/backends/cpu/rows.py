"""Reductions along one axis, a row at a time.

    parallel for each row:
        for each reduction:
            64 partial results in vectors, then 16, 4 and 1; each stage adds leftover elements
        out[row] = the expression

Where an axis lies inside the reduced one, that axis is the vector and no lanes are combined.
The partial results are stages of the workload because TVM 0.27's `compute_at` drops the guard
that `rfactor` leaves on a length that does not divide.
"""

import functools
import operator
from collections.abc import Callable
from math import prod

from tvm import te, tirx

from tunemill.arithmetic.formula import cast
from tunemill.backends.cpu import jobs
from tunemill.backends.cpu.implementation import Choice, CpuImplementation, Knobs
from tunemill.backends.cpu.nest import Nest, unique
from tunemill.kernels.rows import KEEP, Rows

# TVM's maximum may drop a NaN. That is harmless here, as softmax's sum still includes it.
_REDUCTIONS = {"sum": (te.sum, operator.add), "max": (te.max, tirx.max)}
_PARTIALS = (64, 16, 4, 1)

Element = Callable[[tirx.Expr, tirx.Expr, tirx.Expr], tirx.Expr]


class CpuRows(CpuImplementation):
    KERNEL = Rows
    kernel: Rows

    @property
    def _stages(self) -> list[int]:
        steps = self.kernel.epilogue.steps
        return [number for number, step in enumerate(steps) if step.op in (*_REDUCTIONS, KEEP)]

    @property
    def _wide_steps(self) -> set[int]:
        """The steps that compute in float64.

        A mean is taken in float64 so that the mean of equal numbers is exactly that number: a norm
        magnifies any difference by up to 1 / sqrt(epsilon). A norm's mean of squares stays in
        float32. `var` and `std` square in float64, as in PyTorch, to avoid overflow and underflow.
        """
        steps, wide = self.kernel.epilogue.steps, set()
        for number, step in enumerate(steps):
            if step.op == "sqrt" and step.args[0] in wide:
                wide.add(number)
            if step.op not in ("multiply", "divide") or steps[step.args[0]].op != "sum":
                continue
            total, factor = step.args[0], steps[step.args[1]]
            term = steps[steps[total].args[0]]
            if step.op == "multiply":
                if factor.value == repr(1 / self.kernel.shape[1]) and term.op != "square":
                    wide |= {total, number}
            elif factor.op == "constant" and term.op == "multiply" and len(set(term.args)) == 1:
                wide |= {steps[total].args[0], total, number}
        return wide

    @property
    def _widths(self) -> list[int]:
        """How many partial results each stage of a reduction has."""
        _, length, inner = self.kernel.shape
        return [width for width in _PARTIALS if width <= length] if inner == 1 else [1]

    def tensors(self) -> list[te.Tensor]:
        epilogue = self.kernel.epilogue
        operands = epilogue.placeholders()
        stages: dict[int, te.Tensor] = {}
        wide = self._wide_steps

        def element(step: int, dtype: str) -> Element:
            def evaluate(o: tirx.Expr, k: tirx.Expr, i: tirx.Expr) -> tirx.Expr:
                known = {
                    number: stage(o, k if epilogue.steps[number].op == KEEP else 0, i)
                    for number, stage in stages.items()
                }
                at = (o, k, i)
                return cast(dtype, epilogue.evaluate(operands, at, None, step, known, wide))

            return evaluate

        for number in self._stages:
            step, name = epilogue.steps[number], f"step{number}"
            terms = element(step.args[0], "float64" if number in wide else step.dtype)
            if step.op == KEEP:
                stages[number] = te.compute(self.kernel.shape, terms, name)
            else:
                stages[number] = self._reduce(step.op, terms, name)
        shape = self.kernel.output_shape
        return [*operands, te.compute(shape, element(-1, epilogue.dtype), "out")]

    def _reduce(self, kind: str, element: Element, name: str) -> te.Tensor:
        outer, length, inner = self.kernel.shape
        reduce, combine = _REDUCTIONS[kind]
        widest, *narrower = self._widths
        chunk = te.reduce_axis((0, length // widest), "chunk")
        partial = te.compute(
            (outer, widest, inner),
            lambda o, lane, i: reduce(element(o, chunk.var * widest + lane, i), chunk),
            f"{name}_{widest}",
        )

        def narrow(wide: te.Tensor, width: int) -> te.Tensor:
            count = int(wide.shape[1])
            left = range(length - length % count, length - length % width, width)

            def compute(o: tirx.Expr, lane: tirx.Expr, i: tirx.Expr) -> tirx.Expr:
                terms = [wide(o, start + lane, i) for start in range(0, count, width)]
                return functools.reduce(combine, terms + [element(o, k + lane, i) for k in left])

            return te.compute((outer, width, inner), compute, f"{name}_{width}")

        return functools.reduce(narrow, narrower, partial)

    def knobs(self) -> Knobs:
        (outer, _, inner), cpu = self.kernel.shape, self.cpu
        large = jobs.is_worth_threads(prod(self.kernel.shape), cpu)
        widths = unique(*(min(vectors * cpu.lanes, inner) for vectors in (4, 2, 1)))
        if large and jobs.splits_finely(cpu):
            widths = jobs.balanced_first(
                widths, lambda width: jobs.busiest_piece(outer, inner, width, cpu.threads)
            )
        return {"width": widths, "parallel": (large, not large)} | self.thread_knob(large)

    def schedule(self, nest: Nest, choice: Choice) -> None:
        across = self.kernel.shape[2] == 1
        o, k, i = nest.loops("out")
        tile, column = nest.split(i, choice["width"])
        nest.sch.reorder(o, tile, k, column)
        row = nest.parallel(o, tile, enabled=choice["parallel"])
        nest.vectorize(nest.fuse(k, column) if across else column, unroll=not across)
        for number in reversed(self._stages):
            if self.kernel.epilogue.steps[number].op == KEEP:
                (_, k, column), _ = nest.place(f"step{number}", row)
                nest.vectorize(nest.fuse(k, column) if across else column, unroll=not across)
                continue
            for width in reversed(self._widths):
                block = nest.block(f"step{number}_{width}")
                (o, lane, column), chunks = nest.place(block, row)
                nest.sch.reorder(o, *chunks, lane, column)
                nest.vectorize(nest.fuse(lane, column) if across else column, unroll=True)
                if chunks:
                    nest.initialize_before(block, chunks[0])
