"""What padding means to each operator. One without a rule never sees a padded tensor."""

from tunemill.importer.dynamic.rules import (  # noqa: F401  (each registers its rules)
    indexing,
    movement,
    pointwise,
    products,
    reductions,
    windows,
)
from tunemill.importer.dynamic.rules.registry import PaddedCall, rule_for

__all__ = ["PaddedCall", "rule_for"]
