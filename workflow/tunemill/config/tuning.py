"""The `tuning` section."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from tunemill.config.base import Section, check_folder
from tunemill.config.user_code import local_modules, split_reference
from tunemill.errors import TunemillError
from tunemill.targets.target import Space

MetaScheduleStrategy = Literal["evolutionary", "replay-trace", "replay-func"]
Strategy = Literal["auto", "guided", MetaScheduleStrategy] | Annotated[str, Field(pattern="^path:")]


class TuningConfig(Section):
    """How much to search, how to choose candidates, and how to time them."""

    trials: int = Field(default=2000, ge=0, le=10_000_000)
    """At most this many candidates are measured per model. 0 builds from default schedules."""
    trials_per_task: int = Field(default=64, ge=1, le=1_000_000)
    """At most this many candidates are measured per task."""
    minutes: float | None = Field(default=None, gt=0, le=1_000_000)
    """A wall-clock cap per model. It includes start-up and leaves out waits for the machine."""
    least_gain: float = Field(default=0.01, ge=0, lt=1)
    """Tuning ends early once more of it is expected to gain less than this part of a model's time.
    0 spends the whole budget."""
    space: Space = "auto"
    """`auto` uses tunemill's lowering and design spaces where the target has them. `stock` uses
    TVM's own lowering and rules."""
    strassen: bool = Field(default=True, exclude_if=bool)
    """Whether large float32 products may use [Strassen's method](kernels.md#strassens-method) where
    it is faster. Their packed weights are then 7/4 as large."""
    strategy: Strategy = "auto"
    """How candidates are chosen. `auto` is `guided` in tunemill's design spaces and
    `evolutionary` in TVM's. `path:FILE,class:NAME` is [your own](tuning.md#your-own-strategy)."""
    seed: int = Field(default=0, ge=0)
    """Seeds the search and the kernels' inputs."""
    number: int = Field(default=1, ge=1, le=1_000_000)
    """The least number of calls in one timing sample."""
    repeat: int = Field(default=5, ge=1, le=1000)
    """Timing samples per candidate. A candidate far slower than the best gets fewer."""
    min_repeat_ms: float = Field(default=2, ge=0, le=60_000)
    """One sample takes more than `number` calls if it would be shorter than this."""
    cpu_flush: bool = False
    """Flush a kernel's arguments but the first from every cache before each timed call. A sample
    is then one call, whatever `number` and `min_repeat_ms` say. Without it only weights are cold,
    as in a running model."""
    adaptive_training: bool = True
    """Retrain the XGBoost model of `evolutionary` only when its data has grown by a fifth."""
    timeout_seconds: float = Field(default=60, gt=0, le=86_400)
    """A candidate that takes longer to build, or to time, is recorded as `timeout`."""
    tasks_per_job: int = Field(default=64, ge=1)
    """How many tasks one job tunes with the same warm workers. 1 gives a job per task, but those
    of an [alternative](tuning.md#choosing-between-alternatives) stay together."""

    @field_validator("strategy", mode="before")
    @classmethod
    def _names_a_class(cls, given: Any) -> Any:
        try:
            _user_strategy(str(given))
        except TunemillError as error:
            raise ValueError(str(error)) from None
        return given

    @property
    def excluded_methods(self) -> tuple[str, ...]:
        return () if self.strassen else ("strassen",)

    @property
    def user_strategy(self) -> tuple[Path, str] | None:
        return _user_strategy(self.strategy)

    @property
    def files(self) -> tuple[Path, ...]:
        """The file of the user's own strategy, and the local modules that it imports."""
        return tuple(local_modules(self.user_strategy[0])) if self.user_strategy else ()


def _user_strategy(strategy: str) -> tuple[Path, str] | None:
    if not strategy.startswith("path:"):
        return None
    file, name = split_reference(strategy.removeprefix("path:"))
    return check_folder(Path(file)).absolute(), name
