rule import_model:
    input:
        exported=rules.export.output,
    output:
        LAYOUT.outcome("import", "{model}"),
    log:
        LAYOUT.log("import", "{model}"),
    conda:
        "../../envs/export.yaml"
    threads: ONE_CORE
    message:
        "Importing {wildcards.model} into Relax"
    shell:
        "tunemill stage import {wildcards.model:q}"
