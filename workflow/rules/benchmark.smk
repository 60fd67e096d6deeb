rule benchmark_model:
    input:
        bundle=rules.compile.output,
        untuned=rules.compile_untuned.output if RUN.builds_untuned else [],
        merged=merged,
    output:
        LAYOUT.outcome("benchmark", RUN.machine, "{target}", "{model}"),
    log:
        LAYOUT.log("benchmark", RUN.machine, "{target}", "{model}"),
    conda:
        "../../envs/evaluate.yaml"
    threads: timing_threads
    message:
        "Checking and timing {wildcards.model} on {wildcards.target}"
    shell:
        "tunemill stage benchmark {wildcards.model:q} {wildcards.target:q}"
