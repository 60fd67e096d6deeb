"""What the benchmark stage leaves behind for one model, target and machine."""

import statistics
from datetime import datetime
from pathlib import Path
from types import MappingProxyType
from typing import Any

from pydantic import Field

from tunemill.config.quality import Precision, QualityConfig
from tunemill.errors import Status
from tunemill.extract.calibration import LayerChoice
from tunemill.support.records import Record, Value

MEASUREMENT_FILE = "measurement.json"


class Ratio(Value):
    """A ratio of median latencies. A single block gives no interval and no p-value."""

    value: float
    low: float | None
    high: float | None
    p_value: float | None


class Serving(Value):
    """Of a new process that imports only the runner's runtime, and serves several callers."""

    callers: int
    calls: int
    """How many were timed."""
    calls_per_second: float
    p99_ms: float
    start_ms: float
    """From before the imports to the first answer."""
    process_mb: float
    """The peak of its resident memory."""


class RunnerResult(Value):
    runner: str
    status: Status
    reason: str | None = None
    setting: str | None = None
    """The fastest of the settings that the runner tried."""
    precision: str | None = None
    """The lowest type that it used. None if it was not built."""
    rejected: tuple[str, ...] = ()
    """Each setting below float32 that a peer tried and could not use, with the reason."""
    max_error: float | None = None
    cosine: float | None = None
    quality: float | None = None
    relative_error: float | None = None
    size_mb: float | None = None
    memory_mb: float | None = None
    load_ms: float | None = None
    serving: Serving | None = None
    blocks: tuple[tuple[float, ...], ...] = ()
    """Every timed call in ms. Equal positions in two runners' lists are from the same round."""
    speedup: Ratio | None = None
    """Against eager."""
    tvm_lead: Ratio | None = None
    """How many times as fast as this runner the tuned model is."""


class KernelTime(Value):
    task: str
    name: str
    family: str
    variant: str = ""
    precision: str = "float32"
    calls: int
    flops: int
    tuned: bool
    time_us: float
    std_us: float

    @property
    def weighted_ms(self) -> float:
        return self.time_us * self.calls / 1000

    @property
    def gflops(self) -> float:
        return self.flops / self.time_us / 1000 if self.time_us else 0.0


def _with_estimated_share(fields: dict[str, Any]) -> dict[str, Any]:
    """Version 1 did not measure `tvm_share`. Its kernels' times over the latency come close."""
    times_ms = [time for block in fields["rows"][0]["blocks"] for time in block]
    if not times_ms:
        return fields
    if not fields["fallback_ops"]:
        return fields | {"tvm_share": 1.0}
    kernels_ms = sum(kernel["time_us"] * kernel["calls"] for kernel in fields["kernels"]) / 1000
    return fields | {"tvm_share": min(kernels_ms / statistics.median(times_ms), 1.0)}


def _with_precision(fields: dict[str, Any]) -> dict[str, Any]:
    """Before version 3, nothing ran below float32."""
    rows = [row | {"precision": "float32"} if row["blocks"] else row for row in fields["rows"]]
    return fields | {"rows": rows}


class Measurement(Record):
    FORMAT = "tunemill-measurement"
    VERSION = 4
    UPGRADES = MappingProxyType({1: _with_estimated_share, 2: _with_precision})

    shape: str
    threads: int
    items: int | None = None
    """In a call: the size of its first input's first axis."""
    precision: Precision = "float32"
    """The one that was asked for."""
    quality: QualityConfig | None = None
    has_real_data: bool = False
    layers: dict[str, LayerChoice] = Field(default_factory=dict)
    """Those of the tuned model, if it was calibrated."""
    fallback_ops: int
    tvm_share: float | None = None
    """The share of the tuned model's time that is spent in TVM. None if it was not timed."""
    refused_schedules: tuple[str, ...] = ()
    """For each kernel whose schedule TVM refused: its name, and what compile took in its place."""
    revision: str | None = None
    """The commit of a hub model."""
    rows: tuple[RunnerResult, ...]
    """The tuned model's row comes first."""
    kernels: tuple[KernelTime, ...]
    peak_gflops: float | None
    """In float32."""
    reduced_peaks: dict[str, float] = Field(default_factory=dict)
    """The same for each lower type that a kernel multiplies in."""
    environment: dict[str, str]
    """The processor, the system and the versions of the libraries that ran."""
    notes: tuple[str, ...] = ()
    """What a reader of the report should know about these figures."""
    measured_at: datetime


def read_measurements(folder: Path) -> list[Measurement]:
    """One measurement for a static model, or one for each sample of a dynamic model."""
    samples = sorted(
        folder.glob(f"[0-9]*/{MEASUREMENT_FILE}"), key=lambda file: int(file.parent.name)
    )
    return [Measurement.read(file) for file in samples or [folder / MEASUREMENT_FILE]]
