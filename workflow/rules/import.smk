rule import_model:
    input:
        run=settings_for("import"),
        exported=rules.export.output,
    output:
        imported=directory(LAYOUT.imported("{model}")),
        outcome=LAYOUT.outcome("import", "{model}"),
    log:
        LAYOUT.log("import", "{model}"),
    benchmark:
        LAYOUT.usage("import", "{model}")
    conda:
        "../../envs/export.yaml"
    threads: LAUNCH.one_core
    params:
        tunemill=LAUNCH.command,
    message:
        "Importing {wildcards.model} into Relax"
    shell:
        "{params.tunemill} stage import {wildcards.model:q} --run {input.run:q}"
