# snakemake --profile workflow/profiles/cluster-generic, or tunemill run --profile cluster-generic
# For any scheduler with a submit command; this one is PBS Pro's. To change it, copy the folder
# or pass --cluster-generic-submit-cmd. Memory is in MB and runtime in minutes.
executor: cluster-generic
cluster-generic-submit-cmd: >-
  qsub -V -q {resources.queue} -l place={resources.placement}
  -l select=1:ncpus={threads}:mem={resources.mem_mb}mb -l walltime={resources.runtime}:00
jobs: 50
retries: 2 # after pre-emption or a lost node; tuning resumes from its journals
latency-wait: 30
local-cores: 2

default-resources:
  mem_mb: 4000
  runtime: 40
  queue: workq
  placement: shared

set-threads:
  export: 2
  import_model: 2

# resolve, tune and benchmark_model ask for the target's `threads`, on a node to themselves.
# `target: host` is the node that resolve lands on: keep it in tune's queue.
set-resources:
  export:
    mem_mb: 8000
  import_model:
    mem_mb: 8000
  compile:
    mem_mb: 8000
  compile_untuned:
    mem_mb: 8000
  resolve:
    runtime: 5
    placement: excl
    # queue: tuning
  tune:
    runtime: 240
    placement: excl
    # queue: tuning
  benchmark_model:
    mem_mb: 8000
    runtime: 70
    placement: excl
    # queue: evaluation
