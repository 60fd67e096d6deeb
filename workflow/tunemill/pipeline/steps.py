"""Which step does which job."""

from collections.abc import Callable

from tunemill.pipeline import model_steps, report_steps, tuning_steps
from tunemill.pipeline.execute import Step
from tunemill.pipeline.jobs import Job
from tunemill.pipeline.run import Run


def step_for(run: Run, job: Job) -> Step:
    model, target = str(job.model), str(job.target)
    steps: dict[str, Callable[[], Step]] = {
        "resolve": lambda: tuning_steps.resolve_step(run, target),
        "export": lambda: model_steps.export_step(run, model),
        "import": lambda: model_steps.import_step(run, model),
        "extract": lambda: model_steps.extract_step(run, model, target),
        "plan": lambda: tuning_steps.plan_step(run),
        "tune": lambda: tuning_steps.tune_step(run, target, str(job.batch)),
        "merge": lambda: tuning_steps.merge_step(run),
        "compile": lambda: model_steps.compile_step(run, model, target, untuned=False),
        "untuned": lambda: model_steps.compile_step(run, model, target, untuned=True),
        "benchmark": lambda: model_steps.benchmark_step(run, model, target),
        "report": lambda: report_steps.report_step(run),
        "verdict": lambda: report_steps.verdict_step(run),
    }
    return steps[job.stage]()
