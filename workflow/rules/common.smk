from tunemill.pipeline import launch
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
    files = RUN.models[wildcards.model].entry.files
    return LAUNCH.users_files(files, LAYOUT.outcome("export", wildcards.model))


def strategy_files(wildcards):
    outcome = LAYOUT.outcome("tune", wildcards.target, wildcards.batch)
    return LAUNCH.users_files(RUN.config.tuning.files, outcome)


def batches(wildcards):
    plans = checkpoints.plan.get().output
    return [*plans, *(job.outcome_file for job in MakePlan(LAUNCH.run).batches())]


def database(wildcards):
    """A merge is no reason to compile or time a model again, but a change of its `winners` is.

    Only a job that asks for the checkpoint here is judged again once the merge has run.
    """
    merged = checkpoints.merge.get().output if RUN.tunes else []
    return [ancient(str(path)) for path in [*merged, LAYOUT.database(wildcards.target)]]


def winners(wildcards):
    if not RUN.tunes:
        return []
    checkpoints.merge.get()
    return LAYOUT.winners(wildcards.target, wildcards.model)
