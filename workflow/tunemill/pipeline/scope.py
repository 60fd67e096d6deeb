"""Which models and targets a run needs, when it is asked for some of the artifacts only."""

from collections.abc import Sequence
from pathlib import Path

from tunemill.pipeline.run import Run
from tunemill.pipeline.stages import job_of
from tunemill.pipeline.stages.models import Calibrate
from tunemill.pipeline.stages.tuning import MakePlan, Merge


def narrow(run: Run, asked: Sequence[str]) -> Run:
    """Without this, the plan for one bundle would export and tune every model in the config."""
    pairs = [_pairs_behind(run, Path(path).absolute()) for path in asked] if run.tunes else []
    if not pairs or not all(pairs) or _is_tuned(run):
        return run
    models, targets = map(set, zip(*set().union(*pairs), strict=True))
    kept = {name: model for name, model in run.models.items() if name in models}
    return run.model_copy(update={"models": kept, "only_targets": tuple(sorted(targets))})


def _pairs_behind(run: Run, path: Path) -> set[tuple[str, str]]:
    """The models and targets that a path is made from. Empty if it may need all of them."""
    layout = run.layout
    return {
        (model, target)
        for model, target in run.pairs
        for artifact in (
            layout.merged(target),
            layout.bundle(target, model),
            layout.benchmark(run.machine, target, model),
        )
        if artifact.absolute() == path
    }


def _is_tuned(run: Run) -> bool:
    """Whether every model's tuning is up to date. A narrower plan would then be needless work."""
    calibrations = (Calibrate(run, *pair) for pair in run.pairs)
    jobs = [
        MakePlan(run),
        Merge(run),
        *(job_of(run, "resolve", target=target) for target in run.targets),
        *(
            job_of(run, stage, model=model)
            for stage in ("export", "import")
            for model in run.models
        ),
        *(
            job_of(run, "examples", model=name)
            for name in run.models
            if run.models[name].has_examples
        ),
        *(job for job in calibrations if job.is_needed),
        *(job_of(run, "extract", model=model, target=target) for model, target in run.pairs),
    ]
    return all(job.outcome_file.exists() and not job.why_stale() for job in jobs)
