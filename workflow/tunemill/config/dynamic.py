"""A model's `dynamic:` mapping."""

import math
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from tunemill.config.base import Name, Section

MAX_SIZE = 2**20
"""For a batch, a sequence or the side of an image."""
MAX_DIMENSIONS = 4
MAX_SHAPES = 64
"""Every combination of the dimensions' samples is tuned and benchmarked."""

Size = Annotated[int, Field(ge=1, le=MAX_SIZE)]


def one_or_many(given: Any) -> Any:
    return given if isinstance(given, list | tuple) else [given]


Axes = Annotated[tuple[int, ...], BeforeValidator(one_or_many), Field(min_length=1)]


class DimensionSpec(Section):
    """A symbolic dimension. [dynamic-shapes.md](dynamic-shapes.md) says how it is served."""

    axes: dict[str, Axes] = Field(min_length=1)
    """For each of `forward`'s parameters that has the dimension, its axis or a list of axes."""
    min: Size = 1
    """The smallest size that the bundle takes."""
    max: Size
    """The largest."""
    samples: Annotated[tuple[Size, ...], BeforeValidator(one_or_many)] = ()
    """The sizes to tune and benchmark at. Default: three drawn with the model's `seed`, or two
    where there are several dimensions."""

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.min >= self.max:
            raise ValueError(f"min is {self.min} and max is {self.max}; make max the larger")
        for size in self.samples:
            if not self.min <= size <= self.max:
                raise ValueError(
                    f"the sample {size} is outside {self.min} to {self.max}; "
                    "drop it, or widen the range"
                )
        return self


def samples_to_draw(dimensions: int) -> int:
    return 3 if dimensions == 1 else 2


def _check_size(dimensions: dict[str, DimensionSpec]) -> dict[str, DimensionSpec]:
    if len(dimensions) > MAX_DIMENSIONS:
        raise ValueError(f"there are {len(dimensions)} dimensions; keep at most {MAX_DIMENSIONS}")
    drawn = samples_to_draw(len(dimensions))
    shapes = math.prod(len(set(spec.samples)) or drawn for spec in dimensions.values())
    if shapes > MAX_SHAPES:
        raise ValueError(f"the samples combine to {shapes} shapes; keep at most {MAX_SHAPES}")
    return dimensions


Dimensions = Annotated[
    dict[Name, DimensionSpec],
    BeforeValidator(lambda given: {} if given is None else given),
    AfterValidator(_check_size),
]
