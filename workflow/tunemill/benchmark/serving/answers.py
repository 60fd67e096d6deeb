"""Whether a server answers as well as the runner that passed the accuracy gate."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tunemill.accuracy.cases import Case
from tunemill.accuracy.numbers import as_array, unmasked
from tunemill.export.exported import Exported

# Another number of threads adds in another order, so it rounds differently.
_ERROR_FACTOR = 4
_NEGLIGIBLE_ERROR = 1e-4


def checked_cases(exported: Exported, callers: int) -> list[Case]:
    """One for each caller. They differ, so that an answer that reaches another caller shows."""
    return list(itertools.islice(itertools.cycle(exported.arrays()), callers))


def relative_error(outputs: Sequence[Any], case: Case) -> float:
    """The L2 error of the worst output, over the norm of PyTorch's."""
    errors = [0.0]
    for output, reference in zip(outputs, case.outputs, strict=True):
        wide = np.complex128 if np.iscomplexobj(reference) else np.float64
        actual, expected = as_array(output).astype(wide), reference.astype(wide)
        if actual.shape != expected.shape:
            return math.inf
        compared = np.isfinite(expected) & unmasked(expected)
        difference = np.linalg.norm(actual[compared] - expected[compared])
        errors.append(float(difference / (np.linalg.norm(expected[compared]) or 1)))
    return math.inf if any(map(math.isnan, errors)) else max(errors)


def is_as_right(served: Sequence[float], timed: Sequence[float]) -> bool:
    """From the two's errors on the same cases."""
    return max(served) <= max(_ERROR_FACTOR * max(timed), _NEGLIGIBLE_ERROR)
