rule extract:
    input:
        run=settings_for("extract"),
        imported=rules.import_model.output,
        target=rules.resolve.output,
        calibration=calibration_if_any,
    output:
        lowered=directory(LAYOUT.lowered("{target}", "{model}")),
        tasks=LAYOUT.tasks("{target}", "{model}"),
        outcome=LAYOUT.outcome("extract", "{target}", "{model}"),
    log:
        LAYOUT.log("extract", "{target}", "{model}"),
    benchmark:
        LAYOUT.usage("extract", "{target}", "{model}")
    conda:
        "../../envs/tune.yaml"
    threads: LAUNCH.one_core
    params:
        tunemill=LAUNCH.command,
    message:
        "Extracting the tasks of {wildcards.model} for {wildcards.target}"
    shell:
        "{params.tunemill} stage extract {wildcards.model:q} {wildcards.target:q} --run {input.run:q}"
