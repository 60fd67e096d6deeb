"""A model's `precision`, and the `quality` that it must keep."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field, field_validator, model_validator

from tunemill.config.base import Section, suggest
from tunemill.config.user_code import PREFIX, split_reference
from tunemill.errors import TunemillError

Precision = Literal["float32", "bfloat16", "int8"]
"""From the highest to the lowest."""

METRICS = ("cosine", "top1")


class QualityConfig(Section):
    """What a model must keep of the float32 model's answers. [accuracy.md](accuracy.md#quality)
    defines the metrics. A plain string stands for a mapping with only `metric`."""

    metric: str = Field(default="cosine", max_length=4096)
    """`cosine`, `top1`, or `path:FILE,function:NAME`, which scores the model that it is given."""
    keep: float = 0.99
    """The lowest value of the metric that passes, above 0 and at most 1."""

    @model_validator(mode="before")
    @classmethod
    def _read_plain_string(cls, given: Any) -> Any:
        return {"metric": given} if isinstance(given, str) else given

    @field_validator("metric")
    @classmethod
    def _check_metric(cls, metric: str) -> str:
        if metric not in METRICS and function_in(metric) is None:
            hint = suggest(metric, METRICS, otherwise="use cosine, top1 or path:FILE,function:NAME")
            raise ValueError(f"{metric[:80]!r} is not a metric; {hint}")
        return metric

    @field_validator("keep")
    @classmethod
    def _check_keep(cls, keep: float) -> float:
        if not 0 < keep <= 1:
            raise ValueError(f"{keep:g} is not above 0 and at most 1; write 0.99 to keep 99%")
        return keep

    @property
    def function(self) -> tuple[Path, str] | None:
        """The file and the name of the user's own metric."""
        return function_in(self.metric)


def function_in(text: str) -> tuple[Path, str] | None:
    """For validators: the file and the name in `path:FILE,function:NAME`."""
    if not text.startswith(PREFIX):
        return None
    try:
        file, name = split_reference(text.removeprefix(PREFIX), "function")
    except TunemillError as error:
        raise ValueError(str(error)) from None
    return Path(file), name
