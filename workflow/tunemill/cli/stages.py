"""`tunemill stage ...`: the command behind each rule."""

from pathlib import Path
from typing import Annotated

import typer

from tunemill.errors import TunemillError
from tunemill.paths import CONFIG_FILE

app = typer.Typer(
    help="Run one job of the workflow by hand. The stages before it must have run.",
    no_args_is_help=True,
)

Model = Annotated[str, typer.Argument(help="The model's name, as in the tables.")]
Target = Annotated[str, typer.Argument(help="The target's name.")]
ConfigFile = Annotated[Path, typer.Option("--configfile", help="The config.")]
RunFile = Annotated[
    Path | None,
    typer.Option("--run", help="A run's <results>/run.json, in place of the config."),
]


@app.command()
def resolve(target: Target = "host", config: ConfigFile = CONFIG_FILE, run: RunFile = None) -> None:
    """Describe a target, on the machine that will time it."""
    _do(config, run, "resolve", target=target)


@app.command()
def export(model: Model, config: ConfigFile = CONFIG_FILE, run: RunFile = None) -> None:
    """Export a model, with its inputs and reference outputs."""
    _do(config, run, "export", model=model)


@app.command("import")
def import_model(model: Model, config: ConfigFile = CONFIG_FILE, run: RunFile = None) -> None:
    """Convert an exported model to Relax, and check it against PyTorch."""
    _do(config, run, "import", model=model)


@app.command()
def extract(
    model: Model, target: Target = "host", config: ConfigFile = CONFIG_FILE, run: RunFile = None
) -> None:
    """List a model's tuning tasks."""
    _do(config, run, "extract", model=model, target=target)


@app.command()
def plan(config: ConfigFile = CONFIG_FILE, run: RunFile = None) -> None:
    """Share out the budget, and put the tasks that need trials into batches."""
    _do(config, run, "plan")


@app.command()
def tune(
    batch: Annotated[str, typer.Argument(help="The batch's id in <results>/plans/.")],
    target: Target = "host",
    config: ConfigFile = CONFIG_FILE,
    run: RunFile = None,
) -> None:
    """Tune one batch of tasks."""
    _do(config, run, "tune", target=target, batch=batch)


@app.command()
def merge(config: ConfigFile = CONFIG_FILE, run: RunFile = None) -> None:
    """Merge the trials into each target's database."""
    _do(config, run, "merge")


@app.command("compile")
def compile_bundle(
    model: Model,
    target: Target = "host",
    untuned: Annotated[bool, typer.Option("--untuned", help="Use default schedules.")] = False,
    config: ConfigFile = CONFIG_FILE,
    run: RunFile = None,
) -> None:
    """Build a model's bundle from the database."""
    _do(config, run, "untuned" if untuned else "compile", model=model, target=target)


@app.command()
def benchmark(
    model: Model, target: Target = "host", config: ConfigFile = CONFIG_FILE, run: RunFile = None
) -> None:
    """Check a bundle's answers, then time it beside its peers."""
    _do(config, run, "benchmark", model=model, target=target)


@app.command()
def report(config: ConfigFile = CONFIG_FILE, run: RunFile = None) -> None:
    """Write the tables, the summary and the page."""
    _do(config, run, "report")


@app.command()
def verdict(config: ConfigFile = CONFIG_FILE, run: RunFile = None) -> None:
    """Exit with 1 if a model did not pass and was not expected to fail."""
    _do(config, run, "verdict")


def _do(config: Path, saved: Path | None, stage: str, **names: str) -> None:
    from tunemill.pipeline.execute import execute
    from tunemill.pipeline.jobs import Job
    from tunemill.pipeline.run import Run
    from tunemill.pipeline.steps import step_for

    if saved is None:
        from tunemill.config.load import load_config

        run = Run.start(load_config(config))
    else:
        run = Run.read(saved)
    job = Job(stage, machine=run.machine if stage == "benchmark" else None, **names)
    run.check_names(job.model, job.target)
    outcome = execute(run, job, step_for(run, job))
    # In a workflow, a model's failure must not stop the others. By hand, it should show.
    if outcome.failure is not None and saved is None:
        raise TunemillError(f"{job}: {outcome.failure.stage} ended as {outcome.failure.status}")
