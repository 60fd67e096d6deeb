# What `make serving` builds. benchmarks/serving.py does the timing.
results: results/serving

models:
  - {model: "torchvision:resnet18", name: resnet18}
  - {model: "torchvision:regnet_y_400mf", name: regnet_y_400mf}
  - {model: "torchvision:mobilenet_v2", name: mobilenet_v2}
  - {model: "huggingface:sentence-transformers/all-MiniLM-L6-v2", name: minilm, seq_len: 128}

tuning:
  trials: 0

benchmark:
  against: []
  seconds: 1
