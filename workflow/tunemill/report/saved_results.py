"""A finished run, as its tables give it."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from tunemill.report.tables import read_manifest, read_table

_KEY = ["model", "target", "machine"]


@dataclass
class Timing:
    median_ms: float
    blocks: dict[int, list[float]] = field(default_factory=dict)
    """By round."""


@dataclass
class Result:
    """One model at one shape, on one target and machine, in one run."""

    status: str = ""
    reason: str = ""
    shape: str | None = None
    threads: int | None = None
    processor: str | None = None
    timings: dict[str, Timing] = field(default_factory=dict)


def read_results(folder: Path) -> dict[tuple[str, ...], list[Result]]:
    """By model, target and machine, one for each shape."""
    report = folder if (folder / "results.parquet").is_file() else folder / "report"
    processors = read_manifest(report).processors
    place = [*_KEY, "shape"]
    columns = [*place, "runner", "threads", "status", "reason", "median_ms"]
    results: dict[tuple[str, ...], Result] = defaultdict(Result)
    for row in read_table(report, "results", columns).to_pylist():
        result = results[tuple(row[column] for column in place)]
        if row["runner"] == "tvm":
            result.status, result.reason = row["status"], row["reason"] or ""
            result.shape, result.threads = row["shape"], row["threads"]
            result.processor = processors.get(row["machine"])
        if row["status"] == "pass" and (row["median_ms"] or 0) > 0:
            result.timings[row["runner"]] = Timing(row["median_ms"])

    samples = read_table(report, "samples", [*place, "runner", "block", "time_ms"]).drop_null()
    blocks = samples.group_by([*place, "runner", "block"], use_threads=False)
    for row in blocks.aggregate([("time_ms", "list")]).to_pylist():
        timings = results[tuple(row[column] for column in place)].timings
        if row["runner"] in timings:
            timings[row["runner"]].blocks[row["block"]] = row["time_ms_list"]
    grouped = defaultdict(list)
    for key, result in results.items():
        if result.status:
            grouped[key[: len(_KEY)]].append(result)
    return dict(grouped)
