"""`tunemill stage ...`: the command behind each rule."""

from collections.abc import Callable
from inspect import Parameter, Signature
from pathlib import Path
from typing import Annotated, Any

import typer

from tunemill.config.load import load_config
from tunemill.config.target import HOST
from tunemill.errors import TunemillError
from tunemill.paths import CONFIG_FILE
from tunemill.pipeline.execute import execute
from tunemill.pipeline.run import Run
from tunemill.pipeline.stages import STAGES, Compile, CompileUntuned, job_of

app = typer.Typer(
    help="Run one job of the workflow by hand. The stages before it must have run.",
    no_args_is_help=True,
)

_RUN_HELP = "A run's <results>/run.json, in place of the config."
_PARAMETERS: dict[str, tuple[Any, Any]] = {
    "model": (Annotated[str, typer.Argument(help="The model's name, as in the tables.")], ...),
    "batch": (Annotated[str, typer.Argument(help="The batch's id in <results>/plans/.")], ...),
    "target": (Annotated[str, typer.Argument(help="The target's name.")], HOST),
    "untuned": (Annotated[bool, typer.Option("--untuned", help="Use default schedules.")], False),
    "config": (Annotated[Path, typer.Option("--configfile", help="The config.")], CONFIG_FILE),
    "saved": (Annotated[Path | None, typer.Option("--run", help=_RUN_HELP)], None),
}


def _command(stage: str) -> Callable[..., None]:
    def command(config: Path, saved: Path | None, untuned: bool = False, **names: str) -> None:
        run = Run.read(saved) if saved else Run.start(load_config(config))
        job = job_of(run, CompileUntuned.STAGE if untuned else stage, **names)
        failure = execute(job).failure
        if failure and (not saved or job.fails_with_its_model):
            raise TunemillError(
                f"{job}: {failure.stage} ended as {failure.status}: {failure.reason}"
            )

    names = [*STAGES[stage].ARGUMENTS, *["untuned"] * (stage == Compile.STAGE), "config", "saved"]
    parameters = [
        Parameter(name, Parameter.KEYWORD_ONLY, annotation=kind, default=default)
        for name, (kind, default) in ((name, _PARAMETERS[name]) for name in names)
    ]
    command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    return command


for _name, _stage in STAGES.items():
    if _stage is not CompileUntuned:
        app.command(_name, help=_stage.__doc__)(_command(_name))
