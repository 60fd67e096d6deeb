"""The runners of `tunemill subgraphs`. Unlike the others, they keep a log's recorded strides."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

import tunemill
from tunemill.benchmark.runners import inductor
from tunemill.benchmark.runners.base import Engine, Job, Settings, private_copies
from tunemill.benchmark.runners.eager import TorchEngine
from tunemill.export.exported import Exported
from tunemill.models.sources.fuser_log import graph_of
from tunemill.models.sources.script_graph import ScriptGraph
from tunemill.runtime.tensors import to_torch

PROFILING_CALLS = 3
"""TorchScript fuses only after it has watched some calls."""


class SubgraphEngine(TorchEngine):
    def __init__(self, function: Callable[..., Any], graph: ScriptGraph, export: Exported) -> None:
        super().__init__(function, on_gpu=False)
        self.graph = graph
        self.signature = export.info.signature

    def bind(self, inputs: Sequence[Any]) -> Callable[[], Any]:
        args, _ = self.signature.arguments([to_torch(array) for array in private_copies(inputs)])
        return functools.partial(self.function, *self.graph.with_recorded_strides(args))

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        for _ in range(PROFILING_CALLS):
            super().run(inputs)
        return self.signature.flatten_result(super().run(inputs))


def _interpreter(graph: ScriptGraph, job: Job) -> Any:
    torch._C._set_graph_executor_optimize(False)
    return graph.function()


def _nnc(shapes: str, graph: ScriptGraph, job: Job) -> Any:
    torch._C._jit_set_texpr_fuser_enabled(True)
    torch._C._jit_override_can_fuse_on_cpu(True)
    torch.jit.set_fusion_strategy([(shapes, 2)])
    return graph.function()


def _inductor(graph: ScriptGraph, job: Job) -> Any:
    return inductor.compiled(graph.module(), on_gpu=False)


def _tvm(graph: ScriptGraph, job: Job) -> Any:
    assert job.bundle is not None
    return tunemill.load(job.bundle, threads=job.target.threads)


# Each runner has a process to itself, so the executor's global switches are its own.
_FUNCTIONS: dict[str, Callable[[ScriptGraph, Job], Any]] = {
    "interpreter": _interpreter,
    "nnc_static": functools.partial(_nnc, "STATIC"),
    "nnc_dynamic": functools.partial(_nnc, "DYNAMIC"),
    "inductor": _inductor,
    "tvm": _tvm,
}


def settings(job: Job) -> Settings:
    """`job.runner` is `subgraph:` and then the runner's name."""

    def build() -> Engine:
        torch.set_num_threads(job.target.threads)
        export = Exported(job.export)
        graph = ScriptGraph(graph_of(export.info.entry))
        return SubgraphEngine(_FUNCTIONS[job.runner.partition(":")[2]](graph, job), graph, export)

    return {"recorded strides": build}
