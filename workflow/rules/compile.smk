rule compile:
    input:
        tasks=rules.extract.output,
        merged=merged,
        winners=winners,
    output:
        LAYOUT.outcome("compile", "{target}", "{model}"),
    log:
        LAYOUT.log("compile", "{target}", "{model}"),
    conda:
        "../../envs/tune.yaml"
    threads: ONE_CORE
    message:
        "Compiling {wildcards.model} for {wildcards.target}"
    shell:
        "tunemill stage compile {wildcards.model:q} {wildcards.target:q}"


rule compile_untuned:
    input:
        tasks=rules.extract.output,
    output:
        LAYOUT.outcome("untuned", "{target}", "{model}"),
    log:
        LAYOUT.log("untuned", "{target}", "{model}"),
    conda:
        "../../envs/tune.yaml"
    threads: ONE_CORE
    message:
        "Compiling {wildcards.model} for {wildcards.target} from default schedules"
    shell:
        "tunemill stage compile {wildcards.model:q} {wildcards.target:q} --untuned"
