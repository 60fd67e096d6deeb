"""`tunemill run`: Snakemake on the packaged workflow."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from tunemill.cli.lists import ListOptionsCommand
from tunemill.cli.tables import print_rows
from tunemill.config.load import read_settings
from tunemill.errors import TunemillError
from tunemill.paths import CONFIG_FILE, PROFILES, SNAKEFILE, Layout
from tunemill.support.machine import usable_cpus
from tunemill.support.records import digest, write_atomically

_SETS_CORES = r"(--cores|--jobs)(=.*)?|-[a-zA-Z]*[cj](\d*|all)"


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

    command = [sys.executable, "-P", "-m", "snakemake", *passed]
    command += [f"--snakefile={SNAKEFILE}", f"--directory={directory}"]
    command += ["--configfile", str(_hand_over(settings, directory))]
    if profile is not None:
        is_packaged = not Path(profile).exists() and (PROFILES / profile).is_dir()
        command.append(f"--profile={PROFILES / profile if is_packaged else profile}")
    elif not any(re.fullmatch(_SETS_CORES, word) for word in passed):
        command.append(f"--cores={usable_cpus()}")
    if not as_json:
        os.execv(sys.executable, command)
    settings |= dict(word.split("=", 1) for word in passed if word.startswith("results="))
    results = directory / Path(str(settings.get("results", "results"))).expanduser()
    status = subprocess.run(command, stdout=sys.stderr).returncode
    print_rows(_results(Layout(results)), as_json)
    raise typer.Exit(status)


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


def _hand_over(settings: dict[str, Any], directory: Path) -> Path:
    """Snakemake's own reader refuses tabs and UTF-16, so it gets a clean copy."""
    text = json.dumps(settings, indent=1)
    name = digest(text.encode())[:12]
    copy = directory.absolute() / ".snakemake" / "tunemill" / name / "config.json"
    write_atomically(copy, text)
    return copy
