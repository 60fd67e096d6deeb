"""Attention: a product, a softmax over the keys, and a product with the values."""

from tunemill.kernels.expression import Expression
from tunemill.kernels.kernel import FusedKernel, dimensions


class Attention(FusedKernel):
    """The operands are `q[head][query][d]`, `k[head][key][d]` and `v[head][key][e]`."""

    FAMILY = "attention"

    score: Expression
    """Scale, bias and mask, over `[head][key][query]`."""

    @property
    def expressions(self) -> tuple[Expression, ...]:
        return self.score, *super().expressions

    @property
    def title(self) -> str:
        return f"attention_{dimensions(*self.shape[:2], *self.operands[1].shape[1:])}"

    @property
    def flops(self) -> int:
        heads, queries, breadth = self.shape
        _, keys, depth = self.operands[1].shape
        return 2 * heads * queries * keys * (depth + breadth)
