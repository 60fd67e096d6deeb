# Journals and the database are no rule's output: Snakemake deletes those when a job starts.


checkpoint plan:
    input:
        tasks=outcomes(for_each_pair(RUN, "extract")),
    output:
        LAYOUT.outcome("plan"),
    log:
        LAYOUT.log("plan"),
    localrule: True
    conda:
        "../../envs/tune.yaml"
    message:
        "Planning the tuning"
    shell:
        "tunemill stage plan"


rule tune:
    input:
        plan=rules.plan.output,
    output:
        LAYOUT.outcome("tune", "{target}", "{batch}"),
    log:
        LAYOUT.log("tune", "{target}", "{batch}"),
    conda:
        "../../envs/tune.yaml"
    threads: timing_threads
    message:
        "Tuning batch {wildcards.batch} for {wildcards.target}"
    shell:
        "tunemill stage tune {wildcards.batch} {wildcards.target:q}"


checkpoint merge:
    input:
        batches,
    output:
        LAYOUT.outcome("merge"),
    log:
        LAYOUT.log("merge"),
    localrule: True
    conda:
        "../../envs/tune.yaml"
    message:
        "Merging the trials into the database"
    shell:
        "tunemill stage merge"
