# Only a model with a `precision` below float32, or with `dtype: bfloat16`, has this job.
rule calibrate:
    input:
        run=settings_for("calibrate"),
        imported=rules.import_model.output,
        examples=examples_below_float32,
        target=rules.resolve.output,
    output:
        calibration=LAYOUT.calibration("{target}", "{model}"),
        outcome=LAYOUT.outcome("calibrate", "{target}", "{model}"),
    log:
        LAYOUT.log("calibrate", "{target}", "{model}"),
    benchmark:
        LAYOUT.usage("calibrate", "{target}", "{model}")
    conda:
        "../../envs/export.yaml"
    threads: 2 * LAUNCH.one_core
    params:
        tunemill=LAUNCH.command,
    message:
        "Calibrating {wildcards.model} for {wildcards.target}"
    shell:
        "{params.tunemill} stage calibrate {wildcards.model:q} {wildcards.target:q} --run {input.run:q}"
