"""Makes `backward` fail, where a detached result would leave gradients silently short."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tunemill.errors import TunemillError


def run_without_gradient(run: Callable[[Sequence[Any]], Any], args: Sequence[Any]) -> Any:
    if torch.is_grad_enabled() and any(getattr(arg, "requires_grad", False) for arg in args):
        return _WithoutGradient.apply(run, *args)
    return run(args)


class _WithoutGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, run: Callable[..., Any], *args: Any) -> tuple[Any, ...]:
        return tuple(run(args))

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        raise TunemillError("tunemill's kernels are for inference; train the PyTorch model itself")
