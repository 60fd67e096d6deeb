rule export:
    output:
        LAYOUT.outcome("export", "{model}"),
    log:
        LAYOUT.log("export", "{model}"),
    conda:
        "../../envs/export.yaml"
    threads: ONE_CORE
    message:
        "Exporting {wildcards.model}"
    shell:
        "tunemill stage export {wildcards.model:q}"
