# What `make bench` runs. benchmarks/bench.py chooses the results folder.
models:
  - {model: "torchvision:resnet18", name: resnet18}
  - {model: "torchvision:resnet50", name: resnet50}
  - {model: "torchvision:mobilenet_v2", name: mobilenet_v2}
  - {model: "huggingface:google-bert/bert-base-uncased", name: bert-base, seq_len: 128}
  - {model: "huggingface:sentence-transformers/all-MiniLM-L6-v2", name: minilm, seq_len: 128}
  - {model: "timm:vit_small_patch16_224", name: vit-small}

tuning:
  minutes: 0.5
  # So high that the clock ends the search.
  trials: 100000
  trials_per_task: 1000

benchmark:
  against: [eager, inductor, onnxruntime, openvino]
  seconds: 10
