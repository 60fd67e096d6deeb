"""A depthwise convolution or a norm joins the product that reads it."""

from tunemill.extract.graph import KernelGraph, Node
from tunemill.extract.rewrites import Rewrite, are_float32
from tunemill.extract.views import View
from tunemill.kernels.chained import Chained
from tunemill.kernels.expansion import Expansion
from tunemill.kernels.rows import Rows
from tunemill.kernels.window import Window
from tunemill.targets.target import Cpu

_FEWEST_ROWS = 32
"""For each thread. With fewer, the threads do better to share out the product's columns."""
_MOST_COLUMNS_PER_ROW = 8
"""Every block of rows reads all the weights."""


def chain(graph: KernelGraph, first: Node, product: Node, cpu: Cpu) -> Rewrite | None:
    if not are_float32(first, product):
        return None
    kernel = first.kernel
    if isinstance(kernel, Rows) and not kernel.reduced and kernel.shape[2] == 1:
        name, (rows, depth, _) = "norm in product", kernel.shape
    elif isinstance(kernel, Window) and len(first.operands) > 1:
        name, depth = "fused projection", kernel.shape[3]
        rows = first.outputs[0].size // depth
    else:
        return None
    if not product.dense_product or (isinstance(kernel, Expansion) and kernel.sliding.skips_lines):
        return None
    left, *others = product.views
    whole = View.whole(first.outputs[0], (rows, depth)).broadcast((product.shape[0], rows, depth))
    if left != whole or rows < _FEWEST_ROWS * cpu.threads:
        return None
    is_wide = others[0].footprint > _MOST_COLUMNS_PER_ROW * rows * depth
    if is_wide or any(view.buffer == left.buffer for view in others):
        return None
    fused = Node(
        Chained(first=kernel, product=product.dense_product),
        (*first.views, *others),
        {},
        product.outputs,
        tuple(dict.fromkeys(first.modules + product.modules)),
        first.origins | product.origins,
    )
    return Rewrite(name, (first, product), (fused,))
