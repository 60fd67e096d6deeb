"""One PyTorch module for all callers, each of which has its share of the intra-op threads."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from tunemill.benchmark.serving.deployment import Bind, Concurrency


def compiled(module: torch.nn.Module, on_gpu: bool, options: Sequence[str] = ()) -> Any:
    """`options` are flags of Inductor's config to turn on."""
    from torch._inductor import config

    # Freezing makes the weights constants, which lets Inductor fold norms and prepack them.
    # Dynamo reads the flag too, so it cannot be given through `options`.
    config.freezing = True
    # A pool of compile workers would outlive the compilation and wake while others are timed.
    config.compile_threads = 1
    flags = dict.fromkeys([*options, *["triton.cudagraphs"] * on_gpu], True)
    return torch.compile(module, dynamic=False, options=flags)


def load(
    concurrency: Concurrency,
    file: Path,
    mode: str,
    bfloat16: str | None = None,
    inductor_options: Sequence[str] | None = None,
    script_optimizer: str | None = None,
) -> Bind:
    """`mode` and `script_optimizer` name functions of torch. `bfloat16` is `cast` or `autocast`."""
    torch.set_num_threads(concurrency.threads_per_call)
    if script_optimizer:
        warnings.filterwarnings("ignore", r"`torch\.jit\..*` is deprecated", FutureWarning)
        model = getattr(torch.jit, script_optimizer)(torch.jit.load(file))
        arguments = _by_position
    else:
        model, arguments = torch.load(file, mmap=True, weights_only=False)
    if inductor_options is not None:
        model = compiled(model, False, inductor_options)
    without_gradients = getattr(torch, mode)

    def bind(inputs: Sequence[Any]) -> Callable[[], Any]:
        tensors = list(map(_tensor, inputs))
        if bfloat16 == "cast":
            tensors = [each.bfloat16() if each.is_floating_point() else each for each in tensors]
        args, kwargs = arguments(tensors)
        is_autocast = bfloat16 == "autocast"
        types = torch.autocast("cpu", torch.bfloat16) if is_autocast else contextlib.nullcontext()

        def call() -> Any:
            # Both are settings of the calling thread.
            with without_gradients(), types:
                return model(*args, **kwargs)

        return call

    return bind


def _by_position(tensors: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
    return tensors, {}


def _tensor(array: Any) -> torch.Tensor:
    """`from_numpy` does not know the types that NumPy has from ml_dtypes."""
    dtype = getattr(torch, array.dtype.name)
    return torch.from_numpy(array.reshape(-1).view("uint8")).view(dtype).reshape(array.shape)
