# What `make dynamic` runs: one bundle for every length, and a static one for each of its samples.
results: results/dynamic

models:
  - &minilm
    model: huggingface:sentence-transformers/all-MiniLM-L6-v2
    weights: pretrained
    name: static-16
    seq_len: 16
  - {<<: *minilm, name: static-77, seq_len: 77}
  - {<<: *minilm, name: static-128, seq_len: 128}
  - <<: *minilm
    name: dynamic
    dynamic:
      batch: {axes: {input_ids: 0}, max: 3, samples: [1]}
      seq: {axes: {input_ids: 1}, min: 2, max: 256, samples: [16, 77, 128]}

tuning:
  minutes: 1

benchmark:
  seconds: 6
  serving_seconds: 0
