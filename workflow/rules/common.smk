from tunemill.pipeline import launch
from tunemill.pipeline.jobs import Job, for_each_pair, jobs
from tunemill.pipeline.tuning_steps import planned_batches

RUN = launch.start_run(workflow)
LAYOUT = RUN.layout
ONE_CORE = launch.one_core(workflow)

shell.prefix(launch.shell_prefix(workflow, RUN))


wildcard_constraints:
    target="[^/]+",
    model="[^/]+",
    batch="[0-9a-f]+",


def outcomes(some_jobs):
    return [job.outcome(RUN) for job in some_jobs]


def timing_threads(wildcards):
    return launch.timing_threads(workflow, RUN, wildcards.target)


def batches(wildcards):
    return [checkpoints.plan.get().output[0], *outcomes(planned_batches(RUN))]


def merged(wildcards):
    """An input for jobs that a merge may leave standing: Snakemake judges only these afresh.

    A new merge is itself no reason to run. It rewrites a model's `winners` only if they changed.
    """
    return ancient(checkpoints.merge.get().output[0]) if RUN.tunes else []


def winners(wildcards):
    if not merged(wildcards):
        return []
    return LAYOUT.outcome("winners", wildcards.target, wildcards.model)
