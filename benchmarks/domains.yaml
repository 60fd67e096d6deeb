# Speech, segmentation, recommendation, time series, video and long text, from default schedules.
results: results/domains

models:
  - {model: "path:benchmarks/models/domains.py,class:Conformer", name: conformer}
  - {model: "path:benchmarks/models/domains.py,class:Segmenter", name: upernet}
  - {model: "path:benchmarks/models/domains.py,class:Recommender", name: sasrec}
  - {model: "path:benchmarks/models/domains.py,class:Forecaster", name: patchtsmixer}
  - {model: "torchvision:s3d", name: s3d}
  - {model: "path:benchmarks/models/domains.py,class:LongReader", name: longt5}

tuning:
  trials: 0

benchmark:
  against: [onnxruntime, openvino]
  seconds: 8
  serving_seconds: 0
