"""Let the rows of a tile share one address where they lie in one line of an image.

A convolution finds pixel `start + row` by dividing by the image's width. When the tile's height
divides that width, only `start` needs dividing and each row is a fixed distance from the first.
TVM's simplifier misses this, and the rows then take an address register each.
"""

from math import gcd

import tvm_ffi
from tvm import tirx

from tunemill.support.rewriting import STATIC, analyzer_for, find, substitute


def divide_once_per_tile(body: tirx.Stmt) -> tirx.Stmt:
    analyzer = analyzer_for(body)
    first = {loop.loop_var: 0 for loop in find(body, tirx.For) if loop.kind in STATIC}

    def visit(division: tirx.FloorDiv | tirx.FloorMod) -> tirx.Expr:
        if not isinstance(division.b, tirx.IntImm):
            return division
        start = analyzer.simplify(substitute(division.a, first))
        within = analyzer.simplify(division.a - start)
        steps, bound = analyzer.modular_set(start), analyzer.const_int_bound(within)
        if (
            not 0
            <= bound.min_value
            < bound.max_value
            < gcd(steps.coeff, steps.base, division.b.value)
        ):
            return division
        if isinstance(division, tirx.FloorDiv):
            return tirx.FloorDiv(start, division.b)
        return tirx.FloorMod(start, division.b) + within

    return tvm_ffi.structural_map(body, ((tirx.FloorDiv, tirx.FloorMod), visit))
