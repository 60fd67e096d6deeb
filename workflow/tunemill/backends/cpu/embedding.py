"""An embedding that reads its table as a product has packed it, so that one copy serves both."""

from dataclasses import dataclass

import numpy as np
from tvm import DataType, te, tirx

from tunemill.arithmetic import narrow
from tunemill.backends.cpu import tiles, words
from tunemill.backends.cpu.build import OWN_KERNEL
from tunemill.backends.cpu.generic import CpuGeneric
from tunemill.backends.cpu.nest import ceil_div
from tunemill.kernels.embedding import embedding_function
from tunemill.kernels.generic import Generic

WIDENED = {"float16": ("float32",), "bfloat16": (narrow.BFLOAT16, "float32")}
"""The types in which a product may hold the table of a model that is cast to half precision."""


@dataclass(frozen=True)
class PackedEmbedding(CpuGeneric):
    """It is in no registry: compile takes it once it knows the product's variant."""

    kernel: Generic
    transposed: bool
    """The product's columns are the table's rows, as in a tied output layer."""
    word: int
    """How many elements the product takes in one step of its reduction."""
    dtype: str
    """Of the product's weights. It holds every number of the table exactly."""

    @property
    def _order(self) -> slice:
        return slice(None, None, -1 if self.transposed else 1)

    def pack(self, index: int, array: np.ndarray) -> np.ndarray:
        if index != 0:
            return array
        table = array.reshape(self.kernel.operands[0].shape)
        if self.dtype == narrow.BFLOAT16:
            table = table.view(self.dtype)
        table = table.astype(self.dtype, copy=False)
        weight = (table.T if self.transposed else table)[None]
        if self.word > 1:
            weight = words.pack_words(weight, weight.shape[1])
        return tiles.pack_panels(weight, self.variant.panel)

    def function(self) -> tirx.PrimFunc:
        access, width = self.kernel.operands[0], self.variant.panel
        depth, columns = access.shape[self._order]
        shape = (1, ceil_div(columns, width), ceil_div(depth, self.word), width)
        panels = te.placeholder(shape, "int32" if self.word > 1 else self.dtype, "weight")

        def read(*position: tirx.Expr) -> tirx.Expr:
            k, j = position[self._order]
            stored = panels(0, j // width, k // self.word, j % width)
            if self.word > 1:
                shift = tirx.Cast("int32", k % self.word) * DataType(self.dtype).bits
                stored = tirx.Cast(self.dtype, tirx.RShift(stored, shift))
            value = narrow.to_float32(stored)
            return value.astype(access.dtype) if access.dtype in WIDENED else value

        function = embedding_function(self.kernel.operands, panels, read)
        return function.with_attr(OWN_KERNEL, self.kernel.FAMILY)
