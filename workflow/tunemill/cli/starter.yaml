# yaml-language-server: $schema=config.schema.json
# Check this file with `tunemill doctor`, and run it with `tunemill run`.

results: results # where every artifact goes
mode: all # all | tune (stop at the database) | eval (start from it)

models: # `tunemill models` lists the names
  - torchvision:resnet18
  # - path:model.py,class:MyModel
  # - model: huggingface:sentence-transformers/all-MiniLM-L6-v2 # needs the huggingface extra
  #   name: minilm
  #   seq_len: 128
  #   weights: pretrained
  #   precision: int8 # or bfloat16
  #   data: texts.txt # to calibrate on, and to judge the quality

targets:
  - name: host
    target: host # the machine that times, with all its physical cores

tuning:
  minutes: 2 # at most, per model; raise it later and the trials so far are kept

benchmark:
  # Also inductor, torchscript and tvm_untuned. A peer that is not installed is skipped.
  against: [eager, onnxruntime, openvino]
