# Only a model with `data`, `quality` or a `precision` below float32 has this job.
rule examples:
    input:
        run=settings_for("examples"),
        exported=rules.export.output,
        files=example_files,
    output:
        examples=directory(LAYOUT.examples("{model}")),
        outcome=LAYOUT.outcome("examples", "{model}"),
    log:
        LAYOUT.log("examples", "{model}"),
    benchmark:
        LAYOUT.usage("examples", "{model}")
    conda:
        "../../envs/export.yaml"
    threads: LAUNCH.one_core
    params:
        tunemill=LAUNCH.command,
    message:
        "Making the examples of {wildcards.model}"
    shell:
        "{params.tunemill} stage examples {wildcards.model:q} --run {input.run:q}"
