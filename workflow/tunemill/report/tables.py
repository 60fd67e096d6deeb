"""The four tables: their schemas, their rows, and reading them back."""

import io
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import Field

from tunemill.benchmark.measurement import KernelTime, RunnerResult
from tunemill.errors import TunemillError
from tunemill.report.findings import Finding
from tunemill.report.inputs import Histories, ReportInputs
from tunemill.support.records import Record, write_atomically

MANIFEST_FILE = "manifest.json"

Row = dict[str, Any]

_TEXT, _WHOLE, _REAL = pa.string(), pa.int64(), pa.float64()
_PLACE = {"model": _TEXT, "target": _TEXT, "machine": _TEXT, "shape": _TEXT, "threads": _WHOLE}

SCHEMAS = {
    "results": pa.schema(
        _PLACE
        | {
            "runner": _TEXT,
            "status": _TEXT,
            "reason": _TEXT,
            "median_ms": _REAL,
            "p90_ms": _REAL,
            "speedup": _REAL,
            "speedup_low": _REAL,
            "speedup_high": _REAL,
            "p_value": _REAL,
            "max_error": _REAL,
            "cosine": _REAL,
            "fallback_ops": _WHOLE,
            "bundle": _TEXT,
            "setting": _TEXT,
            "tvm_share": _REAL,
            "revision": _TEXT,
            "precision": _TEXT,
            "quality": _REAL,
            "relative_error": _REAL,
            "items_per_second": _REAL,
            "size_mb": _REAL,
            "memory_mb": _REAL,
            "load_ms": _REAL,
            "p99_ms": _REAL,
            "callers": _WHOLE,
            "served_calls": _WHOLE,
            "served_items_per_second": _REAL,
            "served_p99_ms": _REAL,
            "start_ms": _REAL,
            "process_mb": _REAL,
            "sweep": _TEXT,
        }
    ),
    "samples": pa.schema(
        _PLACE | {"runner": _TEXT, "block": _WHOLE, "time_ms": _REAL, "sweep": _TEXT}
    ),
    "kernels": pa.schema(
        _PLACE
        | {
            "task": _TEXT,
            "name": _TEXT,
            "family": _TEXT,
            "weight": _WHOLE,
            "time_us": _REAL,
            "std_us": _REAL,
            "weighted_ms": _REAL,
            "gflops": _REAL,
            "share_of_peak": _REAL,
            "tuned": pa.bool_(),
            "precision": _TEXT,
            "sweep": _TEXT,
        }
    ),
    "trials": pa.schema(
        {
            "task": _TEXT,
            "target": _TEXT,
            "status": _TEXT,
            "latency_us": _REAL,
            "measured_at": pa.timestamp("us", tz="UTC"),
            "seconds": _REAL,
        }
    ),
}

# Tables of earlier format versions lack these, which then read as null.
_LATER_COLUMNS = (
    *("tvm_share", "revision"),
    *("precision", "quality", "relative_error"),
    *("items_per_second", "size_mb", "memory_mb", "load_ms"),
    *("p99_ms", "callers", "served_calls", "served_items_per_second", "served_p99_ms"),
    *("start_ms", "process_mb"),
    "sweep",
)

# A spreadsheet runs a cell that starts with one of these as a formula.
_FORMULA_START = r"^([=+\-@\t\r])"


class TablesManifest(Record):
    """The version is in its own file, as a table loses its metadata when a user saves it again."""

    FORMAT = "tunemill-report"
    VERSION = 5

    tables: tuple[str, ...] = tuple(SCHEMAS)
    processors: dict[str, str] = Field(default_factory=dict)
    """By machine name. Users choose those names, so two runs may give one to different hardware."""


def _frame(name: str, rows: Iterable[Row]) -> pd.DataFrame:
    """The named table's columns, which are null where a row lacks the key."""
    return pd.DataFrame(list(rows), columns=SCHEMAS[name].names, dtype=object)


def trials_frame(histories: Histories) -> pd.DataFrame:
    rows = (
        dict(trial, target=target, task=task)
        for (target, task), history in histories.items()
        for trial in history.ordered_trials()
    )
    return _frame("trials", rows)


def write_tables(run: ReportInputs, findings: list[Finding], out: Path) -> None:
    runners = [(finding, runner) for finding in findings for runner in finding.rows]
    blocks = (
        _place(finding) | {"runner": runner.runner, "block": index, "time_ms": times}
        for finding, runner in runners
        for index, times in enumerate(runner.blocks)
    )
    frames = {
        "results": _frame("results", (_result_row(*each, run.results) for each in runners)),
        "samples": _frame("samples", blocks).explode("time_ms"),
        "kernels": _frame("kernels", (_kernel_row(f, k) for f in findings for k in f.kernels)),
        "trials": trials_frame(run.histories),
    }
    for name, frame in frames.items():
        table, content = pa.Table.from_pandas(frame, SCHEMAS[name]), io.BytesIO()
        # With pandas' metadata, readers would get the frame's `object` types back.
        pq.write_table(table.replace_schema_metadata(), content)
        write_atomically(out / f"{name}.parquet", content.getvalue())
    as_text = frames["results"].replace(_FORMULA_START, r"'\1", regex=True)
    write_atomically(out / "results.csv", as_text.to_csv(index=False, lineterminator="\r\n"))
    measured = ((f.subject.machine, f.measurement) for f in findings if f.measurement)
    processors = {machine: each.environment["processor"] for machine, each in measured}
    TablesManifest(processors=processors).write(out / MANIFEST_FILE)


def find_report(folder: Path) -> Path:
    """Users name a results folder, or the folder of the tables itself."""
    return folder if (folder / "results.parquet").is_file() else folder / "report"


def read_manifest(report: Path) -> TablesManifest:
    """Tables that were copied without their manifest are assumed to have the current format."""
    path = report / MANIFEST_FILE
    return TablesManifest.read(path) if path.exists() else TablesManifest()


def read_table(report: Path, name: str, columns: list[str]) -> pa.Table:
    """Only the named columns need be there: users filter these tables and save them again."""
    path = report / f"{name}.parquet"
    if not path.is_file():
        raise TunemillError(f"{path} is missing; name a results folder whose run has finished")
    read_manifest(report)  # refuses a newer format
    try:
        readable = [*pq.read_schema(path).names, *_LATER_COLUMNS]
        if missing := [column for column in columns if column not in readable]:
            raise TunemillError(f"{path} has no column {missing[0]!r}; write the report again")
        return pq.read_table(path, schema=pa.schema(map(SCHEMAS[name].field, columns)))
    except (pa.ArrowException, OSError):
        raise TunemillError(f"{path} is not a whole {name} table; write the report again") from None


def _place(finding: Finding) -> Row:
    """The columns that say what was measured, and where."""
    subject, measurement = finding.subject, finding.measurement
    place: Row = {"model": subject.model, "target": subject.target, "machine": subject.machine}
    place["sweep"] = subject.point.label or None
    if measurement is None:
        return place | {"threads": subject.threads}
    return place | {"shape": measurement.shape, "threads": measurement.threads}


def _result_row(finding: Finding, result: RunnerResult, results: Path) -> Row:
    row = _place(finding) | dict(result)
    if result.blocks:
        row["median_ms"] = finding.medians[result.runner]
        row["p90_ms"] = finding.percentile_ms(result, 90)
        row["p99_ms"] = finding.percentile_ms(result, 99)
        row["items_per_second"] = finding.items_per_second(result.runner)
    if serving := result.serving:
        row["callers"], row["served_calls"] = serving.callers, serving.calls
        row["served_items_per_second"] = finding.served_items_per_second(result)
        row["served_p99_ms"] = serving.p99_ms
        row["start_ms"], row["process_mb"] = serving.start_ms, serving.process_mb
    if speedup := result.speedup:
        row["speedup"], row["p_value"] = speedup.value, speedup.p_value
        row["speedup_low"], row["speedup_high"] = speedup.low, speedup.high
    if finding.measurement:
        row["revision"] = finding.measurement.revision
        if result.runner.startswith("tvm"):
            row["fallback_ops"] = finding.measurement.fallback_ops
    if result.runner == "tvm":
        row["tvm_share"] = finding.tvm_share
        row["bundle"] = finding.subject.bundle and os.path.relpath(finding.subject.bundle, results)
    return row


def _kernel_row(finding: Finding, kernel: KernelTime) -> Row:
    derived = {
        "weight": kernel.calls,
        "weighted_ms": kernel.weighted_ms,
        "gflops": kernel.gflops,
        "share_of_peak": finding.share_of_peak(kernel),
    }
    return _place(finding) | dict(kernel) | derived
