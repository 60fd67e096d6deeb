"""The results of a finished run, read back from its tables."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from tunemill.report.tables import read_manifest, read_table

_PLACE = ["model", "target", "machine"]


@dataclass(frozen=True)
class SavedResult:
    """One model at one shape, on one target and machine."""

    status: str
    reason: str
    shape: str
    """Empty if the model failed before its benchmark."""
    threads: int | None
    processor: str | None
    median_ms: dict[str, float]
    """By runner, for those that passed."""
    samples: pd.DataFrame
    """Its rows of the samples table."""


def read_saved_results(folder: Path) -> dict[tuple[str, str, str], list[SavedResult]]:
    """By model, target and machine, with a result for each shape."""
    report = folder if (folder / "results.parquet").is_file() else folder / "report"
    processors = read_manifest(report).processors
    key = [*_PLACE, "shape"]
    columns = [*key, "runner", "threads", "status", "reason", "median_ms"]
    rows = read_table(report, "results", columns).to_pandas(integer_object_nulls=True)
    samples = read_table(report, "samples", [*key, "runner", "block", "time_ms"]).to_pandas()
    samples_of = dict(list(samples.dropna().groupby(key)))
    results: dict[tuple[str, str, str], list[SavedResult]] = {}
    for group, runners in rows.fillna({"shape": "", "reason": ""}).groupby(key, sort=False):
        passed = runners[(runners.status == "pass") & (runners.median_ms > 0)]
        for tvm in runners[runners.runner == "tvm"].itertuples():
            result = SavedResult(
                status=tvm.status,
                reason=tvm.reason,
                shape=tvm.shape,
                threads=tvm.threads,
                processor=processors.get(tvm.machine),
                median_ms=dict(zip(passed.runner, passed.median_ms, strict=True)),
                samples=samples_of.get(group, samples[:0]),
            )
            results.setdefault(group[:3], []).append(result)
    return results
