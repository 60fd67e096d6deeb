"""Tune from an empty database at each precision, and print each model beside its peers."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import geometric_mean
from typing import Annotated, Any, Literal

import pandas as pd
import typer
import yaml

from tunemill.benchmark.precision import has_instruction
from tunemill.config.benchmark import is_peer
from tunemill.config.load import check_config, read_settings
from tunemill.errors import TunemillError
from tunemill.paths import Layout
from tunemill.report import formats
from tunemill.report.findings import LEAST_TVM_SHARE
from tunemill.report.tables import SCHEMAS, read_table
from tunemill.report.terminal import print_table
from tunemill.targets.instructions import host_features

SETTINGS = Path(__file__).with_name("bench.yaml")
OWN_CONFIG = "bench-config.yaml"
KERNELS_SHOWN = 6
PRECISIONS = ("int8", "bfloat16", "float32")
PEERS_WITHOUT = {"int8": ("inductor",), "bfloat16": ("onnxruntime",)}
"""They would only repeat their row of the next precision."""
KEEP = 0.5
"""Random convolutional networks amplify rounding. With so low a `quality.keep`, every runner stays
wholly at the precision, and the errors are compared instead."""


def main(
    model: Annotated[list[str] | None, typer.Option(help="Run this model. Repeatable.")] = None,
    only: Annotated[list[str] | None, typer.Option(help="Keep the model of this name.")] = None,
    precision: Annotated[list[str] | None, typer.Option(help="Default: all. Repeatable.")] = None,
    against: Annotated[list[str] | None, typer.Option(help="Race this peer. Repeatable.")] = None,
    config: Annotated[Path | None, typer.Option(help="Settings laid over bench.yaml.")] = None,
    space: Literal["auto", "stock"] | None = None,
    minutes: Annotated[float | None, typer.Option(help="Tuning time per model.")] = None,
    seconds: Annotated[float | None, typer.Option(help="Timing time per model.")] = None,
    results: Path = Path("results/bench"),
    resume: Annotated[bool, typer.Option("--resume", help="Keep the last run's trials.")] = False,
    show: Annotated[bool, typer.Option("--show", help="Only print the last run.")] = False,
) -> None:
    if unknown := [each for each in precision or () if each not in PRECISIONS]:
        raise TunemillError(f"there is no precision {unknown[0]!r}; use {', '.join(PRECISIONS)}")
    chosen = [each for each in PRECISIONS if each in (precision or PRECISIONS)]
    lacking = ["bfloat16"] * (not has_instruction(host_features(), "bfloat16"))
    status = 0
    if not show:
        overrides = {
            "results": str(results),
            "tuning": given(space=space, minutes=minutes),
            "benchmark": given(seconds=seconds, against=against),
        } | given(models=model)
        settings = read_settings(*filter(None, (SETTINGS, config)), overrides=overrides)
        if only:
            settings["models"] = select(settings["models"], only)
        check_config(settings)
        if not resume:
            empty(results)
        for each in chosen:
            if each not in lacking:
                status |= run(at_precision(settings, each, bool(against)), results, each)
    reports = {each: Layout(results / each).report for each in chosen}
    reports = {each: report for each, report in reports.items() if report.is_dir()}
    if show and not reports:
        raise TunemillError(f"{results} holds no such benchmark; run without --show")
    for each, report in reports.items():
        print_kernels(read_rows(report, "kernels"), each)
    for each in chosen:
        if each in reports:
            status |= not print_models(read_rows(reports[each], "results"), each)
        else:
            why = "this processor has no instruction for it" if each in lacking else "no run ended"
            print(f"\n{each}: unmeasured, as {why}.")
    raise typer.Exit(status)


def given(**options: Any) -> dict[str, Any]:
    return {key: value for key, value in options.items() if value}


def at_precision(settings: dict[str, Any], precision: str, all_peers: bool) -> dict[str, Any]:
    """The models keep their names, so that all precisions share one export and one import."""
    quality = {"quality": {"keep": KEEP}} if precision != "float32" else {}
    entries = (each if isinstance(each, dict) else {"model": each} for each in settings["models"])
    left_out = () if all_peers else PEERS_WITHOUT.get(precision, ())
    peers = [each for each in settings["benchmark"]["against"] if each not in left_out]
    return settings | {
        "models": [quality | each | {"precision": precision} for each in entries],
        "benchmark": settings["benchmark"] | {"against": peers},
    }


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


def run(settings: dict[str, Any], results: Path, precision: str) -> int:
    """The next precision replaces the report and the bundles, so its own folder keeps them."""
    kept, report = results / precision, Layout(results).report
    for old in filter(Path.exists, (kept, report)):
        shutil.rmtree(old)
    results.mkdir(parents=True, exist_ok=True)
    (results / OWN_CONFIG).write_text(yaml.safe_dump(settings, sort_keys=False))
    tunemill = Path(sys.executable).with_name("tunemill")
    status = subprocess.call([tunemill, "run", "--configfile", results / OWN_CONFIG])
    if report.is_dir():
        shutil.copytree(results / "bundles", kept / "bundles", copy_function=os.link)
        for name in (report.name, "logs"):
            shutil.copytree(results / name, kept / name)
    return status


def read_rows(report: Path, table: str) -> pd.DataFrame:
    """`model` also names the shape and the target, where there are several."""
    rows = read_table(report, table, SCHEMAS[table].names).to_pandas()
    shapes = rows["shape"].fillna("None")
    has_several = shapes.groupby(rows.model).transform("nunique") > 1
    rows["model"] += (" at " + shapes).where(has_several, "")
    if rows.target.nunique() > 1:
        rows["model"] += " on " + rows.target
    return rows


def print_models(rows: pd.DataFrame, precision: str) -> bool:
    """Returns whether every runner passed. One that did not might have been the fastest."""
    table, leads, errors, mostly_pytorch, unmatched = [], [], [], [], []
    for model, runners in rows.set_index("runner").groupby("model", sort=False):
        passed = runners[runners.status == "pass"]
        line = {"model": model} | runners.status.to_dict() | passed.median_ms.to_dict()
        # A model of another `dtype` has that type in every runner.
        is_alike = (passed.precision == precision) | (precision == "float32")
        for runner, row in passed[~is_alike].iterrows():
            line[runner] = f"{formats.number(row.median_ms)} in {row.precision}"
        times, error = passed[is_alike].median_ms.to_dict(), passed.relative_error.dropna()
        peers = [runner for runner in times if is_peer(runner)]
        if peers and "tvm" in times:
            fastest = min(peers, key=times.get)
            lead = times[fastest] / times["tvm"]
            line |= {"fastest peer": fastest, "tvm against it": formats.times(lead)}
            if "tvm" in error and error.get(fastest):
                errors.append(error["tvm"] / error[fastest])
                line |= {"our error": error["tvm"], "its error": error[fastest]}
                line["error ratio"] = formats.times(errors[-1])
            if (runners.tvm_share < LEAST_TVM_SHARE).any():
                mostly_pytorch.append(model)
            else:
                leads.append(lead)
        elif "tvm" in passed.index:
            unmatched.append(model)
        table.append(line)
    print_table(table, f"\n{precision}: median latency, ms")
    if leads:
        print(
            f"Against the fastest {precision} peer: geometric mean "
            f"{formats.times(geometric_mean(leads))}, lowest {formats.times(min(leads))}."
        )
    if errors:
        print(f"Relative error over that peer's: at most {formats.times(max(errors))}.")
    if unmatched:
        print(f"Unmeasured, as tvm or every peer ran above {precision}: {', '.join(unmatched)}.")
    if mostly_pytorch:
        print(f"Left out, as they ran mostly in PyTorch: {', '.join(mostly_pytorch)}.")
    failed = rows[rows.status != "pass"]
    if not failed.empty:
        print(
            f"Left out, as they did not pass: {', '.join(failed.runner + ' on ' + failed.model)}."
        )
    return failed.empty


def print_kernels(rows: pd.DataFrame, precision: str) -> None:
    for model, kernels in rows.groupby("model", sort=False):
        total_ms = kernels.weighted_ms.sum()
        peaks = (kernels.gflops / kernels.share_of_peak).groupby(kernels.precision).max().dropna()
        measured = ", ".join(f"{formats.number(peak)} in {type}" for type, peak in peaks.items())
        table = [
            {
                "kernel": row.name,
                "precision": row.precision,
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
            f"\n{model} in {precision}: {len(kernels)} kernels take {formats.number(total_ms)} ms; "
            f"measured peak, GFLOP/s: {measured or formats.NOTHING}",
        )


if __name__ == "__main__":
    try:
        typer.run(main)
    except TunemillError as error:
        sys.exit(f"bench: {error}")
