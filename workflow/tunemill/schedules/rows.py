"""Expressions with reductions along one axis: softmax, the norms, sums and means.

    parallel for each row:
        for each reduction: partial sums in vectors, then a tree over their lanes
        out[row] = the expression

Where an axis lies inside the reduced one, that axis is the vector and no lanes are summed.
"""

from math import prod

from tvm import te, tirx
from tvm.s_tir.schedule import LoopRV, SBlockRV

from tunemill.schedules.kernel import Choice, FusedKernel, Knobs, dimensions, unique
from tunemill.schedules.nest import PARALLEL_WORK, Nest, lanes, power_of_two_below
from tunemill.target import Cpu

REDUCTIONS = ("sum", "max")
KEEP = "keep"
"""A step whose row is stored, because it is costly and read more than once."""


class Rows(FusedKernel):
    """`shape` is `[outer][length][inner]`. The epilogue is the whole computation."""

    FAMILY = "rows"

    purpose: str
    reduced: bool
    """The output has one element for each row."""

    @property
    def output_shape(self) -> tuple[int, ...]:
        outer, length, inner = self.shape
        return outer, 1 if self.reduced else length, inner

    @property
    def title(self) -> str:
        outer, length, inner = self.shape
        return f"{self.purpose}_{dimensions(outer, length, *[inner] * (inner > 1))}"

    @property
    def flops(self) -> int:
        return prod(self.shape) * self.epilogue.operations

    @property
    def _stages(self) -> list[int]:
        steps = self.epilogue.steps
        return [number for number, step in enumerate(steps) if step.op in (*REDUCTIONS, KEEP)]

    def tensors(self, variant: str) -> list[te.Tensor]:
        operands = self.epilogue.placeholders()
        stages: dict[int, te.Tensor] = {}

        def evaluate(step: int, o: tirx.Expr, k: tirx.Expr, i: tirx.Expr) -> tirx.Expr:
            known = {n: t(o, k, i) if t.ndim == 3 else t(o, i) for n, t in stages.items()}
            return self.epilogue.evaluate(operands, (o, k, i), step=step, known=known)

        def stage(number: int) -> te.Tensor:
            step, name = self.epilogue.steps[number], f"step{number}"
            if step.op == KEEP:
                return te.compute(self.shape, lambda *at: evaluate(step.args[0], *at), name)
            k = te.reduce_axis((0, self.shape[1]), "k")
            # TVM's maximum may drop a NaN, which softmax meets again in its sum.
            reduce = te.sum if step.op == "sum" else te.max
            shape = (self.shape[0], self.shape[2])
            return te.compute(
                shape, lambda o, i: reduce(evaluate(step.args[0], o, k.var, i), k), name
            )

        for number in self._stages:
            stages[number] = stage(number)
        return [*operands, te.compute(self.output_shape, lambda *at: evaluate(-1, *at), "out")]

    def knobs(self, variant: str, cpu: Cpu) -> Knobs:
        _, length, inner = self.shape
        most = power_of_two_below(length) if inner == 1 else inner
        large = prod(self.shape) > PARALLEL_WORK
        return {
            "width": unique(*(min(vectors * lanes(cpu), most) for vectors in (4, 2, 1))),
            "parallel": (large, not large),
        }

    def schedule(self, nest: Nest, variant: str, choice: Choice) -> None:
        width, across = choice["width"], self.shape[2] == 1
        stages = [(n, nest.block(f"step{n}")) for n in self._stages]
        partials = {
            n: self._factor(nest, block, width) if across else []
            for n, block in stages
            if self.epilogue.steps[n].op != KEEP
        }
        o, k, i = nest.loops("out")
        tile, column = nest.split(i, 1 if across else width)
        nest.sch.reorder(o, tile, *((column, k) if across else (k, column)))
        row = nest.parallel(o, tile, enabled=choice["parallel"])
        self._vectorize(nest, k, column)
        for number, block in reversed(stages):
            if number not in partials:
                (_, k, column), _ = nest.place(block, row)
                if across:
                    nest.sch.reorder(column, k)
                self._vectorize(nest, k, column)
                continue
            nest.accumulate(block, row)
            for partial in reversed(partials[number]):
                (lane, *unit), (k,) = nest.place(partial, row)
                nest.sch.reorder(*unit, k, lane)
                nest.vectorize(lane, unroll=True)
                nest.initialize_before(partial, k)

    def _vectorize(self, nest: Nest, k: LoopRV, column: LoopRV) -> None:
        if self.shape[2] == 1:
            nest.vectorize(k)
        else:
            nest.vectorize(column, unroll=True)

    def _factor(self, nest: Nest, block: SBlockRV, width: int) -> list[SBlockRV]:
        """Stages of ever fewer partial results, which leave the block only a few to combine."""
        partials, length = [], self.shape[1]
        for count in (width, nest.lanes, 4):
            if 1 < count < length:
                _, lane = nest.split(nest.loops(block)[-1], count)
                partials.append(nest.sch.rfactor(lane, factor_axis=2))
                length = count
        return partials
