# The one job that fails because a model did: it gives the run its exit status, after the report.
rule verdict:
    input:
        last=LAYOUT.outcome("report" if RUN.evaluates else "merge"),
    output:
        LAYOUT.outcome("verdict"),
    log:
        LAYOUT.log("verdict"),
    retries: 0
    localrule: True
    conda:
        "../../envs/tune.yaml"
    message:
        "Checking that every model passed"
    shell:
        "tunemill stage verdict"
