# Speech, segmentation, recommendation, time series, video and long text, from default schedules.
results: results/domains

models:
  - {model: "path:benchmarks/models/domains.py,class:Conformer", name: conformer}
  - {model: "path:benchmarks/models/domains.py,class:Segmenter", name: upernet}
  - {model: "path:benchmarks/models/domains.py,class:Recommender", name: sasrec}
  - {model: "path:benchmarks/models/domains.py,class:Forecaster", name: patchtsmixer}
  - {model: "torchvision:s3d", name: s3d}
  - {model: "path:benchmarks/models/domains.py,class:LongReader", name: longt5}
  - model: huggingface:Qwen3Model
    name: qwen3
    seq_len: 2048
    config:
      {hidden_size: 512, intermediate_size: 1536, num_attention_heads: 8, num_key_value_heads: 4,
       head_dim: 64, num_hidden_layers: 2, vocab_size: 8000}

tuning:
  trials: 0

benchmark:
  against: [onnxruntime, openvino]
  seconds: 8
  serving_seconds: 0
