# The one job that fails because a model did: it gives the run its exit status, after the report.
rule verdict:
    input:
        run=settings_for("verdict"),
        last=rules.write_report.output if RUN.evaluates else rules.merge.output,
    output:
        outcome=LAYOUT.outcome("verdict"),
    log:
        LAYOUT.log("verdict"),
    benchmark:
        LAYOUT.usage("verdict")
    retries: 0
    localrule: True
    conda:
        "../../envs/tune.yaml"
    params:
        tunemill=LAUNCH.command,
    message:
        "Checking that every model passed"
    shell:
        "{params.tunemill} stage verdict --run {input.run:q}"
