"""ATen operators as Relax. A file of converters is registered by importing it here."""

from tunemill.importer.converters import (  # noqa: F401
    activations,
    arithmetic,
    convolution,
    indexing,
    movement,
    norms,
    pooling,
    products,
    reductions,
    resize,
    unary,
)
from tunemill.importer.converters.registry import CONVERTERS, decompositions

__all__ = ["CONVERTERS", "decompositions"]
