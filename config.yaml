# yaml-language-server: $schema=docs/config.schema.json
# The default job. Every key is in docs/config.md. A file given with --configfile replaces this one.

results: results # where every artifact goes
mode: all # all | tune (stop at the database) | eval (start from it)

# Both have random weights, so nothing is downloaded.
models:
  - torchvision:resnet18
  - model: huggingface:BertModel
    name: minilm # the size of all-MiniLM-L6-v2
    seq_len: 128
    config:
      hidden_size: 384
      num_hidden_layers: 6
      num_attention_heads: 12
      intermediate_size: 1536

targets:
  - name: host
    target: host # the machine that times, with all its physical cores

tuning:
  minutes: 3 # at most, per model

benchmark:
  against: [eager, onnxruntime, openvino] # also inductor, torchscript, tvm_untuned
