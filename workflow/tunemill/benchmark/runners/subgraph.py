"""The runners of `tunemill subgraphs`. Unlike the others, they keep a log's recorded strides."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

import tunemill
from tunemill.benchmark.runners.base import RunnerSpec, Settings
from tunemill.benchmark.runners.eager import TorchEngine, torch_copies
from tunemill.benchmark.serving.runtimes.pytorch import compiled
from tunemill.models.sources.fuser_log import graph_of
from tunemill.models.sources.script_graph import ScriptGraph

PROFILING_CALLS = 3
"""TorchScript fuses only after it has profiled some calls."""
_NNC_SHAPES = {"nnc_static": "STATIC", "nnc_dynamic": "DYNAMIC"}


class SubgraphEngine(TorchEngine):
    def __init__(self, spec: RunnerSpec) -> None:
        torch.set_num_threads(spec.target.threads)
        info = spec.exported.info
        self.graph, self.signature = ScriptGraph(graph_of(info.entry)), info.signature
        super().__init__(_function(self.graph, spec), on_gpu=False)

    def bind(self, inputs: Sequence[Any]) -> Callable[[], Any]:
        args, _ = self.signature.arguments(torch_copies(inputs))
        return functools.partial(self.function, *self.graph.with_recorded_strides(args))

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        for _ in range(PROFILING_CALLS):
            super().run(inputs)
        return self.signature.flatten_result(super().run(inputs))


def _function(graph: ScriptGraph, spec: RunnerSpec) -> Callable[..., Any]:
    """Each runner has a process to itself, so it may set TorchScript's global switches."""
    runner = spec.runner.removeprefix("subgraph:")
    if runner == "tvm":
        return tunemill.load(spec.bundle_folder, threads=spec.target.threads)
    if runner == "inductor":
        return compiled(graph.module(), on_gpu=False)
    if runner == "interpreter":
        torch._C._set_graph_executor_optimize(False)
    else:
        torch._C._jit_set_texpr_fuser_enabled(True)
        torch._C._jit_override_can_fuse_on_cpu(True)
        torch.jit.set_fusion_strategy([(_NNC_SHAPES[runner], 2)])
    return graph.function()


def settings(spec: RunnerSpec) -> Settings:
    return {"recorded strides": lambda: SubgraphEngine(spec)}
