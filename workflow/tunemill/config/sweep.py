"""Sweeps: keys of a model that take a list, and give it a row for each combination."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

from pydantic import ValidatorFunctionWrapHandler, WrapValidator

from tunemill.config.quality import Precision
from tunemill.support.records import Value

MAX_POINTS = 256


class Point(Value):
    """One combination. A key that is not swept is None."""

    batch_size: int | None = None
    seq_len: int | None = None
    precision: Precision | None = None

    @property
    def settings(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)

    @property
    def label(self) -> str:
        """As in `batch 8, 64 tokens, int8`."""
        return ", ".join(self._written("batch {}", "{} tokens", "{}"))

    @property
    def suffix(self) -> str:
        """What follows the model's name in paths, as in `-b8-s64-int8`."""
        return "".join(self._written("-b{}", "-s{}", "-{}"))

    def _written(self, *forms: str) -> list[str]:
        return [form.format(value) for form, (_, value) in zip(forms, self, strict=True) if value]


def points(settings: Mapping[str, Any]) -> list[Point]:
    """One empty point if no key has a list."""
    lists = {key: settings[key] for key in Point.model_fields if isinstance(settings[key], tuple)}
    if (count := math.prod(map(len, lists.values()))) > MAX_POINTS:
        raise ValueError(f"the lists combine to {count:,} points; keep at most {MAX_POINTS}")
    return [Point(**dict(zip(lists, x, strict=True))) for x in itertools.product(*lists.values())]


def _one_or_list(given: Any, check: ValidatorFunctionWrapHandler) -> Any:
    """Checks a list's items one by one, so that a bad item gets a single value's message."""
    if not isinstance(given, list | tuple):
        return check(given)
    if not given or any(each is None or isinstance(each, list | tuple | bool) for each in given):
        raise ValueError("a sweep needs a flat list of one or more values; correct the list")
    return tuple(dict.fromkeys(map(check, given)))


SWEPT = WrapValidator(_one_or_list)
"""Marks a key that also takes a list, which it then holds as a tuple."""
