# `make torchbench TORCHBENCH=DIR`: models of a pytorch/benchmark checkout, built from default
# schedules and checked against PyTorch. These need no data and no package beyond the suites'.
results: results/torchbench

models:
  - {model: "torchbench:BERT_pytorch", batch_size: 1}
  - {model: "torchbench:dcgan", batch_size: 2}
  - {model: "torchbench:functorch_dp_cifar10", batch_size: 2}
  - torchbench:lennard_jones
  - {model: "torchbench:phlippe_resnet", batch_size: 2}
  - {model: "torchbench:pyhpc_equation_of_state", batch_size: 4096}
  - {model: "torchbench:squeezenet1_1", batch_size: 1}
  - {model: "torchbench:timm_resnest", batch_size: 1}

tuning:
  trials: 0

benchmark:
  against: [eager]
  seconds: 1
  serving_seconds: 0
