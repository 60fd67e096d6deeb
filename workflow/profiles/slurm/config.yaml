# snakemake --profile workflow/profiles/slurm, or tunemill run --profile slurm
# To change it, copy the folder. Memory is in MB and runtime in minutes.
executor: slurm
jobs: 50
retries: 2 # after pre-emption or a lost node; tuning resumes from its journals
latency-wait: 30
local-cores: 2

default-resources:
  mem_mb: 4000
  runtime: 40
  # slurm_account: my-account
  # slurm_partition: general

set-threads:
  export: 2
  import_model: 2

# resolve, tune and benchmark_model ask for the target's `threads`, on a node to themselves.
# `target: host` is the node that resolve lands on: keep it in tune's partition.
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
    slurm_extra: "'--exclusive'"
    # slurm_partition: tuning
  tune:
    runtime: 240
    slurm_extra: "'--exclusive'"
    # slurm_partition: tuning
  benchmark_model:
    mem_mb: 8000
    runtime: 70
    slurm_extra: "'--exclusive'"
    # slurm_partition: evaluation
