"""PyTorch as it is: the model as its author wrote it, in inference mode."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from tunemill.benchmark.runners.base import Engine, RunnerSpec, Settings, private_copies
from tunemill.benchmark.runners.torch_bfloat16 import CONVERSIONS, InBfloat16, has_bfloat16
from tunemill.benchmark.serving.deployment import Deployment
from tunemill.bundle.structure import Signature
from tunemill.errors import ModelError
from tunemill.export import pickling
from tunemill.runtime.tensors import to_torch

Mode = Callable[[], AbstractContextManager[Any]]


@dataclass
class TorchEngine(Engine):
    """Any PyTorch callable that takes and returns flat tensors."""

    function: Callable[..., Any]
    on_gpu: bool
    mode: Mode = torch.inference_mode
    inductor_options: Sequence[str] | None = None
    """If Inductor compiled `function`."""

    def describe(self, module: torch.nn.Module) -> None:
        """Take the size and the precision from the module that `function` runs."""
        self.module = module
        self.size_bytes = sum(each.nbytes for each in (*module.parameters(), *module.buffers()))
        self.precision = "bfloat16" if isinstance(module, InBfloat16) else None

    def bind(self, inputs: Sequence[Any]) -> Callable[[], Any]:
        tensors = torch_copies(inputs)
        if not self.on_gpu:
            return functools.partial(self.function, *tensors)

        def through_device() -> list[torch.Tensor]:
            outputs = self.function(*(tensor.cuda() for tensor in tensors))
            on_host = [tensor.cpu() for tensor in outputs]
            torch.cuda.synchronize()
            return on_host

        return through_device

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        call = self.bind(inputs)
        with self.mode():
            return call()

    def time(self, call: Callable[[], Any], count: int) -> list[float]:
        with self.mode():
            return super().time(call, count)

    def deploy(self, spec: RunnerSpec) -> Deployment:
        """The whole module is saved, so that a server need not build it with random weights."""
        flat, bfloat16 = self.module, None
        if isinstance(flat, InBfloat16):
            flat, bfloat16 = flat.flat, flat.METHOD
        file, operators_from = spec.scratch / f"{spec.runner}.pt", spec.operators_from
        # A server that runs the user's code for its operators has the classes too.
        with nullcontext() if operators_from else pickling.users_code_by_value():
            torch.save((flat.model, flat.arguments), file, pickle_module=pickling)
        options = {
            "file": file,
            "mode": self.mode.__name__,
            "bfloat16": bfloat16,
            "inductor_options": self.inductor_options,
        }
        return Deployment(
            "pytorch",
            options,
            has_cache=self.inductor_options is not None,
            nested_outputs=True,
            operators_from=operators_from,
        )


class BareEngine(TorchEngine):
    """Times the user's module itself, so that eager does not pay for our flattening of its call."""

    def __init__(self, flat: torch.nn.Module, signature: Signature, mode: Mode) -> None:
        super().__init__(flat, on_gpu=False, mode=mode)
        self.model, self.signature = flat.model, signature

    def bind(self, inputs: Sequence[Any]) -> Callable[[], Any]:
        args, kwargs = self.signature.arguments(torch_copies(inputs))
        return functools.partial(self.model, *args, **kwargs)

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return TorchEngine(self.function, on_gpu=False, mode=self.mode).run(inputs)


def torch_copies(inputs: Sequence[Any]) -> list[torch.Tensor]:
    return [to_torch(array) for array in private_copies(inputs)]


def load_module(spec: RunnerSpec) -> torch.nn.Module:
    """The model, taking and returning flat tensors, on the spec's device and with its threads."""
    torch.set_num_threads(spec.target.threads)
    module = spec.exported.flat_module()
    if not spec.on_gpu:
        return module
    if not torch.cuda.is_available():
        raise ModelError("skipped", "PyTorch finds no CUDA device on this machine")
    torch.backends.cudnn.benchmark = True
    # TF32 keeps 10 bits of mantissa, and cuDNN uses it for fp32 unless told not to.
    torch.backends.cudnn.allow_tf32 = False
    return module.cuda()


def _engine(spec: RunnerSpec, convert: Callable[..., Any] | None = None) -> Engine:
    info = spec.exported.info
    # A model that takes gradients in `forward` can turn them on under no_grad only.
    mode = torch.no_grad if info.uses_autograd else torch.inference_mode
    module = convert(load_module(spec), spec) if convert else load_module(spec)
    if spec.on_gpu or convert:
        engine = TorchEngine(module, spec.on_gpu, mode)
    else:
        engine = BareEngine(module, info.signature, mode)
    engine.describe(module)
    return engine


def settings(spec: RunnerSpec) -> Settings:
    name = "no_grad" if spec.exported.info.uses_autograd else "inference mode"
    return {name: lambda: _engine(spec)}


def reduced_settings(spec: RunnerSpec) -> list[Settings]:
    if not has_bfloat16(spec):
        return []
    return [{name: functools.partial(_engine, spec, each) for name, each in CONVERSIONS.items()}]
