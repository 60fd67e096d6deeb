"""The `limits` section."""

from pydantic import Field

from tunemill.config.base import Section


class LimitsConfig(Section):
    """What one model may take in one stage. Past a limit it gets a row, and the others finish.

    Time spent waiting for the machine does not count.
    """

    export_minutes: float = Field(default=10, gt=0)
    """Building the model, downloads included, and exporting it."""
    examples_minutes: float = Field(default=20, gt=0)
    """Reading its `data`, and recording PyTorch's answers."""
    import_minutes: float = Field(default=20, gt=0)
    """Converting it to Relax and checking that."""
    calibrate_minutes: float = Field(default=60, gt=0)
    """Choosing its layers' number types and scales."""
    extract_minutes: float = Field(default=20, gt=0)
    """Finding its kernels."""
    tune_minutes: float | None = Field(default=None, gt=0)
    """One batch of tasks. Default: none, as each candidate has a limit of its own."""
    compile_minutes: float = Field(default=30, gt=0)
    """Building its bundle."""
    benchmark_minutes: float = Field(default=60, gt=0)
    """Checking and timing it, with all peers."""
    memory_gb: float | None = Field(default=None, gt=0)
    """Memory of a stage's processes together, in GiB. Default: 90% of the machine's. Where the
    job's cgroup allows no more than that, the limit is 90% of the cgroup's."""

    def minutes(self, stage: str) -> float | None:
        limited_as = "compile" if stage == "untuned" else stage
        minutes = getattr(self, f"{limited_as}_minutes", None)
        # Outcomes hold the limit as text, and a default of 60 comes back from run.json as 60.0.
        return None if minutes is None else float(minutes)
