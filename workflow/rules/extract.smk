rule extract:
    input:
        imported=rules.import_model.output,
        target=rules.resolve.output,
    output:
        LAYOUT.outcome("extract", "{target}", "{model}"),
    log:
        LAYOUT.log("extract", "{target}", "{model}"),
    conda:
        "../../envs/tune.yaml"
    threads: ONE_CORE
    message:
        "Extracting the tasks of {wildcards.model} for {wildcards.target}"
    shell:
        "tunemill stage extract {wildcards.model:q} {wildcards.target:q}"
