"""`tunemill run`: Snakemake on the packaged workflow."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Annotated, Any, TextIO

import typer

from tunemill.cli.lists import ListOptionsCommand
from tunemill.cli.tables import print_rows
from tunemill.config.load import read_settings
from tunemill.errors import TunemillError
from tunemill.paths import CONFIG_FILE, Layout
from tunemill.pipeline.command import run_snakemake, snakemake_command
from tunemill.pipeline.progress import progress_on
from tunemill.report.ending import print_ending, print_failures, shown


class RunCommand(ListOptionsCommand):
    """As in Snakemake, several files may follow one `--configfile`."""

    LISTS = ("--configfile", "--configfiles")


def run(
    context: typer.Context,
    model: Annotated[
        list[str] | None,
        typer.Option(help="Run this model, not the config's. Repeatable. Needs no config file."),
    ] = None,
    minutes: Annotated[float | None, typer.Option(help="Tuning time per model.")] = None,
    trials: Annotated[int | None, typer.Option(help="Trials per model; 0 tunes nothing.")] = None,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Run the stages that failed again.")
    ] = False,
    configfile: Annotated[
        list[Path] | None,
        typer.Option("--configfile", "--configfiles", help="Default: config.yaml. Repeatable."),
    ] = None,
    directory: Annotated[
        Path, typer.Option(help="The working directory.", show_default=False)
    ] = Path(),
    profile: Annotated[
        str | None, typer.Option(help="slurm, cluster-generic, or a profile of your own.")
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print only the results' rows; the rest goes to stderr.")
    ] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", help="Show Snakemake's own output, in place of progress.")
    ] = False,
) -> None:
    """Tune, check and time the models, and write the report.

    All other arguments go to Snakemake, such as --dry-run, --cores 4 or --config mode=eval.
    """
    passed = list(context.args)
    if "-d" in passed[:-1]:  # as a short option here, it would be picked out of the likes of -nd
        position = passed.index("-d")
        directory = Path(passed[position + 1])
        del passed[position : position + 2]
    files = configfile or [path for path in [directory / CONFIG_FILE] if path.exists()]
    if not files and not model and not any(word.startswith("models=") for word in passed):
        raise TunemillError(
            f"there is no {directory / CONFIG_FILE}; write one with `tunemill init`, or name a "
            "model, as in `tunemill run --model torchvision:resnet18`"
        )
    settings = read_settings(*files, overrides=_overrides(model, minutes, trials, retry_failed))

    command = snakemake_command(settings, directory, passed, profile)
    if verbose and not as_json:
        os.execv(sys.executable, command)
    if verbose:
        status = subprocess.run(command, stdout=sys.stderr).returncode
    else:
        status = _run_quietly(command, directory, sys.stderr if as_json else sys.stdout)
    if as_json:
        settings |= dict(word.split("=", 1) for word in passed if word.startswith("results="))
        results = directory / Path(str(settings.get("results", "results"))).expanduser()
        print_rows(_results(Layout(results)), as_json)
    raise typer.Exit(status)


def _run_quietly(command: list[str], directory: Path, stream: TextIO) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with progress_on(stream) as progress:
            ended = run_snakemake(command, directory, progress)
    except KeyboardInterrupt:
        print("tunemill: stopped; run the same command again to go on", file=sys.stderr)
        return 128 + signal.SIGINT
    if ended.results is None:
        print(ended.errors, end="", file=sys.stderr, flush=True)
        print(ended.output, end="", file=stream, flush=True)
        return ended.status
    if ended.ending:
        print_ending(ended.ending, ended.results, stream)
    elif not ended.status:
        print(f"Done: {shown(ended.results)}", file=stream)
    if ended.status:
        print(f"tunemill: {ended.reason}", file=sys.stderr)
    if ended.ending:
        print_failures(ended.ending, ended.results, sys.stderr)
    return ended.status


def _results(layout: Layout) -> list[dict[str, Any]]:
    """None where no report stands, as after a dry run or in `mode: tune`."""
    from tunemill.report.tables import SCHEMAS, read_table

    if not layout.outcome("report").exists():
        return []
    return read_table(layout.report, "results", SCHEMAS["results"].names).to_pylist()


def _overrides(
    models: list[str] | None, minutes: float | None, trials: int | None, retry_failed: bool
) -> dict[str, Any]:
    budget = {"minutes": minutes, "trials": trials}
    tuning = {key: value for key, value in budget.items() if value is not None}
    overrides = {"models": models, "tuning": tuning, "retry_failed": retry_failed}
    return {key: value for key, value in overrides.items() if value}
