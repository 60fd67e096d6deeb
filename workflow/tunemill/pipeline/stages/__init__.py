"""The stages. Each has a rule in workflow/rules/, and gets a `tunemill stage` command from here."""

from tunemill.pipeline.job import Job
from tunemill.pipeline.run import Run
from tunemill.pipeline.stages.bundles import Benchmark, Compile, CompileUntuned
from tunemill.pipeline.stages.examples import MakeExamples
from tunemill.pipeline.stages.models import Calibrate, Export, Extract, Import
from tunemill.pipeline.stages.report import Report
from tunemill.pipeline.stages.resolve import Resolve
from tunemill.pipeline.stages.tuning import MakePlan, Merge, Tune
from tunemill.pipeline.stages.verdict import ExitStatus

STAGES: dict[str, type[Job]] = {
    stage.STAGE: stage
    for stage in (
        *(Resolve, Export, MakeExamples, Import, Calibrate, Extract, MakePlan, Tune, Merge),
        *(Compile, CompileUntuned, Benchmark, Report, ExitStatus),
    )
}


def job_of(run: Run, stage: str, **names: str) -> Job:
    run.check_names(names.get("model"), names.get("target"))
    return STAGES[stage](run, machine=run.machine if stage == Benchmark.STAGE else "", **names)
