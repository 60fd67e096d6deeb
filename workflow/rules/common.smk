from tunemill.pipeline import launch
from tunemill.pipeline.stages.models import Calibrate
from tunemill.pipeline.stages.tuning import MakePlan

LAUNCH = launch.start(workflow, config)
RUN = LAUNCH.configured
LAYOUT = RUN.layout


wildcard_constraints:
    target="[^/]+",
    model="[^/]+",
    batch="[0-9a-f]+",


def settings_for(stage):
    return lambda wildcards: LAUNCH.settings_for(stage, wildcards)


def for_each_pair(patterns):
    return lambda wildcards: sorted(
        {
            str(pattern).format(model=model, target=target)
            for model, target in LAUNCH.run.pairs
            for pattern in patterns
        }
    )


def model_files(wildcards):
    return LAUNCH.users_files(RUN.models[wildcards.model].entry.files)


def example_files(wildcards):
    return LAUNCH.users_files(RUN.models[wildcards.model].example_files)


def examples_if_any(wildcards):
    if not RUN.models[wildcards.model].has_examples:
        return []
    return [LAYOUT.examples(wildcards.model), LAYOUT.outcome("examples", wildcards.model)]


def examples_below_float32(wildcards):
    return [] if RUN.models[wildcards.model].precision == "float32" else examples_if_any(wildcards)


def calibration_if_any(wildcards):
    job = Calibrate(RUN, wildcards.model, wildcards.target)
    return [*job.artifacts(), job.outcome_file] if job.is_needed else []


def batches(wildcards):
    plans = checkpoints.plan.get().output
    return [*plans, *(job.outcome_file for job in MakePlan(LAUNCH.run).batches())]


def database(wildcards):
    """Ancient, because a model is compiled again only if the merge changes its `winners` file.

    Snakemake decides that after the merge only for jobs whose own inputs call the checkpoint.
    """
    merged = checkpoints.merge.get().output if RUN.tunes else []
    return [ancient(str(path)) for path in [*merged, LAYOUT.database(wildcards.target)]]


def winners(wildcards):
    if not RUN.tunes:
        return []
    checkpoints.merge.get()
    return LAYOUT.winners(wildcards.target, wildcards.model)
