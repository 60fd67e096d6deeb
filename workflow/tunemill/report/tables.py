"""The four tables: their schemas, their rows, and reading them back."""

import csv
import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import Field

from tunemill.benchmark import statistics
from tunemill.errors import TunemillError
from tunemill.report.findings import Finding, relative
from tunemill.report.inputs import Trial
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
        }
    ),
    "samples": pa.schema(_PLACE | {"runner": _TEXT, "block": _WHOLE, "time_ms": _REAL}),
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

# Tables of format version 1 lack these, which then read as null.
_LATER_COLUMNS = ("tvm_share", "revision")

# A spreadsheet runs a cell that starts with one of these.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class TablesManifest(Record):
    """The tables' version stands beside them, since saving a table again would drop metadata."""

    FORMAT = "tunemill-report"
    VERSION = 2

    tables: tuple[str, ...]
    processors: dict[str, str] = Field(default_factory=dict)
    """By machine: a name that the user chose may stand for unlike hardware."""


def write_tables(findings: list[Finding], trials: list[Trial], results: Path, out: Path) -> None:
    rows = [row for finding in findings for row in _result_rows(finding, results)]
    _write("results", [rows], out)
    write_atomically(out / "results.csv", _as_csv(rows))
    _write("samples", map(_sample_rows, findings), out)
    _write("kernels", map(_kernel_rows, findings), out)
    _write("trials", [map(vars, trials)], out)
    processors = {
        finding.subject.machine: finding.measurement.environment["processor"]
        for finding in findings
        if finding.measurement
    }
    TablesManifest(tables=tuple(SCHEMAS), processors=processors).write(out / MANIFEST_FILE)


def read_manifest(report: Path) -> TablesManifest:
    """Tables that were copied without theirs are taken for the current format."""
    path = report / MANIFEST_FILE
    return TablesManifest.read(path) if path.exists() else TablesManifest(tables=tuple(SCHEMAS))


def read_table(report: Path, name: str, columns: list[str]) -> pa.Table:
    """Only the named columns need be there: users filter these tables and save them again."""
    path = report / f"{name}.parquet"
    if not path.is_file():
        raise TunemillError(f"{path} is missing; name a results folder whose run has finished")
    read_manifest(report)  # refuses a newer format
    schema = pa.schema([SCHEMAS[name].field(column) for column in columns])
    try:
        missing = [column for column in columns if column not in pq.read_schema(path).names]
        if needed := [column for column in missing if column not in _LATER_COLUMNS]:
            raise TunemillError(f"{path} has no column {needed[0]!r}; write the report again")
        table = pq.read_table(path, columns=[each for each in columns if each not in missing])
        for column in missing:
            table = table.append_column(column, pa.nulls(len(table)))
        return table.select(columns).cast(schema)
    except (pa.ArrowException, OSError):
        raise TunemillError(f"{path} is not a whole {name} table; write the report again") from None


def _write(name: str, batches: Iterable[Iterable[Row]], out: Path) -> None:
    schema = SCHEMAS[name]
    tables = [pa.Table.from_pylist(list(rows), schema) for rows in batches]
    content = io.BytesIO()
    pq.write_table(pa.concat_tables([schema.empty_table(), *tables]), content)
    write_atomically(out / f"{name}.parquet", content.getvalue())


def _place(finding: Finding) -> Row:
    subject, measurement = finding.subject, finding.measurement
    return {
        "model": subject.model,
        "target": subject.target,
        "machine": subject.machine,
        "shape": measurement.shape if measurement else None,
        "threads": measurement.threads if measurement else subject.threads,
    }


def _result_rows(finding: Finding, results: Path) -> Iterator[Row]:
    for result in finding.rows:
        row = _place(finding) | result.model_dump(
            include={"runner", "status", "reason", "max_error", "cosine", "setting"}
        )
        if result.blocks:
            row["median_ms"] = finding.medians[result.runner]
            row["p90_ms"] = statistics.percentile(result.blocks, 90)
        if result.speedup:
            row["speedup"] = result.speedup.value
            row["speedup_low"] = result.speedup.low
            row["speedup_high"] = result.speedup.high
            row["p_value"] = result.speedup.p_value
        if result.runner.startswith("tvm") and finding.measurement:
            row["fallback_ops"] = finding.measurement.fallback_ops
        if finding.measurement:
            row["revision"] = finding.measurement.revision
        if result.runner == "tvm":
            row["tvm_share"] = finding.tvm_share
        if result.runner == "tvm" and finding.subject.bundle:
            row["bundle"] = relative(finding.subject.bundle, results)
        yield row


def _sample_rows(finding: Finding) -> Iterator[Row]:
    place = _place(finding)
    for result in finding.rows:
        for index, block in enumerate(result.blocks):
            for time_ms in block:
                yield place | {"runner": result.runner, "block": index, "time_ms": time_ms}


def _kernel_rows(finding: Finding) -> Iterator[Row]:
    for kernel in finding.kernels:
        derived = {
            "weight": kernel.calls,
            "weighted_ms": kernel.weighted_ms,
            "gflops": kernel.gflops,
            "share_of_peak": finding.share_of_peak(kernel),
        }
        yield _place(finding) | kernel.model_dump() | derived


def _as_csv(rows: list[Row]) -> str:
    content = io.StringIO()
    writer = csv.DictWriter(content, SCHEMAS["results"].names)
    writer.writeheader()
    for row in rows:
        writer.writerow({column: _inert(value) for column, value in row.items()})
    return content.getvalue()


def _inert(value: Any) -> Any:
    is_formula = isinstance(value, str) and value.startswith(_FORMULA_STARTS)
    return f"'{value}" if is_formula else value
