rule write_report:
    input:
        benchmarks=outcomes(for_each_pair(RUN, "benchmark", RUN.machine)),
        # Trials that changed no winner still belong in the tables.
        trials=[LAYOUT.outcome("merge")] if RUN.tunes else [],
    output:
        LAYOUT.outcome("report"),
    log:
        LAYOUT.log("report"),
    localrule: True
    conda:
        "../../envs/evaluate.yaml"
    message:
        "Writing the report"
    shell:
        "tunemill stage report"
