# It asks for what the timing jobs ask for, so that on a cluster it sees their kind of node.
rule resolve:
    output:
        LAYOUT.outcome("resolve", "{target}"),
    log:
        LAYOUT.log("resolve", "{target}"),
    priority: 1
    conda:
        "../../envs/tune.yaml"
    threads: timing_threads
    message:
        "Resolving target {wildcards.target}"
    shell:
        "tunemill stage resolve {wildcards.target:q}"
