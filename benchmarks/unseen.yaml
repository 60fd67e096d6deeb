# `make bench ARGS='--config benchmarks/unseen.yaml'`: families that no kernel was written or
# mended for. When one of them leads to a change, put a new one in its place.
models:
  - torchvision:inception_v3
  - timm:rexnet_100
  - {model: "timm:gmlp_ti16_224", batch_size: 4}
  - {model: "huggingface:sentence-transformers/all-mpnet-base-v2", seq_len: 77}
