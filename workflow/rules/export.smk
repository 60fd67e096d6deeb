rule export:
    input:
        run=settings_for("export"),
        files=model_files,
    output:
        exported=directory(LAYOUT.export("{model}")),
        outcome=LAYOUT.outcome("export", "{model}"),
    log:
        LAYOUT.log("export", "{model}"),
    benchmark:
        LAYOUT.usage("export", "{model}")
    conda:
        "../../envs/export.yaml"
    threads: LAUNCH.one_core
    params:
        tunemill=LAUNCH.command,
    message:
        "Exporting {wildcards.model}"
    shell:
        "{params.tunemill} stage export {wildcards.model:q} --run {input.run:q}"
