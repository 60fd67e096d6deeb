"""Tune from an empty database, then print each model beside its peers and its costliest kernels."""

import shutil
import subprocess
import sys
from pathlib import Path
from statistics import geometric_mean
from typing import Annotated, Any, Literal

import pandas as pd
import typer
import yaml

from tunemill.config.benchmark import is_peer
from tunemill.config.load import read_settings
from tunemill.errors import TunemillError
from tunemill.paths import Layout
from tunemill.report import formats
from tunemill.report.findings import LEAST_TVM_SHARE
from tunemill.report.tables import SCHEMAS, read_table
from tunemill.report.terminal import print_table

SETTINGS = Path(__file__).with_name("bench.yaml")
OWN_CONFIG = "bench-config.yaml"
KERNELS_SHOWN = 6


def main(
    model: Annotated[list[str] | None, typer.Option(help="Run this model. Repeatable.")] = None,
    only: Annotated[list[str] | None, typer.Option(help="Keep the model of this name.")] = None,
    config: Annotated[Path | None, typer.Option(help="Settings laid over bench.yaml.")] = None,
    space: Literal["auto", "stock"] | None = None,
    minutes: Annotated[float | None, typer.Option(help="Tuning time per model.")] = None,
    results: Path = Path("results/bench"),
    resume: Annotated[bool, typer.Option("--resume", help="Keep the last run's trials.")] = False,
    show: Annotated[bool, typer.Option("--show", help="Only print the last run.")] = False,
) -> None:
    status = 0
    if not show:
        tuning = {
            key: value for key, value in {"space": space, "minutes": minutes}.items() if value
        }
        overrides: dict[str, Any] = {"results": str(results), "tuning": tuning}
        if model:
            overrides["models"] = model
        settings = read_settings(*filter(None, (SETTINGS, config)), overrides=overrides)
        if only:
            settings["models"] = select(settings["models"], only)
        if not resume:
            empty(results)
        status = run(settings, results)
    report = Layout(results).report
    is_complete = print_models(read_rows(report, "results"))
    print_kernels(read_rows(report, "kernels"))
    raise typer.Exit(status or int(not is_complete))


def select(models: list[Any], names: list[str]) -> list[Any]:
    named = {
        entry["name"]: entry for entry in models if isinstance(entry, dict) and "name" in entry
    }
    if unknown := [name for name in names if name not in named]:
        raise TunemillError(f"no model is named {unknown[0]!r}; use one of {', '.join(named)}")
    return [named[name] for name in names]


def empty(results: Path) -> None:
    if (results / OWN_CONFIG).exists():
        shutil.rmtree(results)
    elif results.exists() and any(results.iterdir()):
        raise TunemillError(f"{results} holds other files than a benchmark's; name a new folder")


def run(settings: dict[str, Any], results: Path) -> int:
    results.mkdir(parents=True, exist_ok=True)
    (results / OWN_CONFIG).write_text(yaml.safe_dump(settings, sort_keys=False))
    tunemill = Path(sys.executable).with_name("tunemill")
    return subprocess.call([tunemill, "run", "--configfile", results / OWN_CONFIG])


def read_rows(report: Path, table: str) -> pd.DataFrame:
    """`model` also names the shape and the target, where there are several."""
    rows = read_table(report, table, SCHEMAS[table].names).to_pandas()
    shapes = rows["shape"].fillna("None")
    has_several = shapes.groupby(rows.model).transform("nunique") > 1
    rows["model"] += (" at " + shapes).where(has_several, "")
    if rows.target.nunique() > 1:
        rows["model"] += " on " + rows.target
    return rows


def print_models(rows: pd.DataFrame) -> bool:
    """Returns whether every runner passed. One that did not might have been the fastest."""
    table, leads, mostly_pytorch = [], [], []
    for model, runners in rows.set_index("runner").groupby("model", sort=False):
        times = runners[runners.status == "pass"].median_ms.to_dict()
        peers = [runner for runner in times if is_peer(runner)]
        line = {"model": model} | runners.status.to_dict() | times
        if peers and "tvm" in times:
            fastest = min(peers, key=times.get)
            lead = times[fastest] / times["tvm"]
            line |= {"fastest peer": fastest, "tvm against it": formats.times(lead)}
            if (runners.tvm_share < LEAST_TVM_SHARE).any():
                mostly_pytorch.append(model)
            else:
                leads.append(lead)
        table.append(line)
    print_table(table, "\nMedian latency, ms")
    if leads:
        print(
            f"Against the fastest peer: geometric mean {formats.times(geometric_mean(leads))}, "
            f"lowest {formats.times(min(leads))}."
        )
    if mostly_pytorch:
        print(f"Left out, as they ran mostly in PyTorch: {', '.join(mostly_pytorch)}.")
    failed = rows[rows.status != "pass"]
    if not failed.empty:
        print(
            f"Left out, as they did not pass: {', '.join(failed.runner + ' on ' + failed.model)}."
        )
    return failed.empty


def print_kernels(rows: pd.DataFrame) -> None:
    for model, kernels in rows.groupby("model", sort=False):
        total_ms = kernels.weighted_ms.sum()
        peaks = (kernels.gflops / kernels.share_of_peak).dropna()
        table = [
            {
                "kernel": row.name,
                "calls": row.weight,
                "us": row.time_us,
                "of time": formats.percent(row.weighted_ms / total_ms),
                "GFLOP/s": row.gflops,
                "of peak": formats.percent(
                    row.share_of_peak if pd.notna(row.share_of_peak) else None
                ),
                "tuned": row.tuned,
            }
            for row in kernels.nlargest(KERNELS_SHOWN, "weighted_ms").itertuples()
        ]
        print_table(
            table,
            f"\n{model}: {len(kernels)} kernels take {formats.number(total_ms)} ms; "
            f"measured FMA peak {formats.number(next(iter(peaks), None))} GFLOP/s",
        )


if __name__ == "__main__":
    try:
        typer.run(main)
    except TunemillError as error:
        sys.exit(f"bench: {error}")
