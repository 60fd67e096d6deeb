"""Random weights under which a wrong answer shows.

Models are initialised for training. Their biases are zero and their norms are the identity, so
dropping either changes nothing; heads and residual branches start at zero; and with batch norm's
initial statistics, MobileNet's outputs shrink to 1e-9.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

NOISE = 0.1
BIAS_NOISE = 0.02
LOWEST_RMS, HIGHEST_RMS = 0.25, 2.0
"""Layers outside this range are scaled into it. Scaling all of them to 1 would sharpen attention
until rounding errors grow from layer to layer."""

DENSE = (nn.Linear, nn.modules.conv._ConvNd)


@torch.no_grad()
def liven(module: nn.Module, run: Callable[[], Any]) -> None:
    """Change the weights in place, calibrating on the one call that `run` makes."""
    for parameter in module.parameters():
        if parameter.is_floating_point() and not nn.parameter.is_lazy(parameter):
            _vary_if_constant(parameter)
    layers = [part for part in module.modules() if isinstance(part, DENSE)]
    biases = [layer.bias for layer in layers if isinstance(layer.bias, torch.Tensor)]
    # With biases in place, a layer that has lost its signal would still look lively.
    for bias in biases:
        bias.zero_()
    _calibrate(module, layers, run)
    for bias in biases:
        bias.normal_(0, BIAS_NOISE)


def _vary_if_constant(parameter: torch.Tensor) -> None:
    if parameter.numel() == 0:
        return
    lowest, highest = parameter.aminmax()
    if lowest != highest:
        return
    if highest.abs() < NOISE:
        parameter.normal_(0, NOISE)
    else:
        parameter.mul_(torch.empty_like(parameter).uniform_(0.8, 1.2))


def _calibrate(module: nn.Module, layers: list[nn.Module], run: Callable[[], Any]) -> None:
    # A head tied to an embedding is left alone: scaling it would upset every layer before it.
    settled = {id(part.weight) for part in module.modules() if isinstance(part, nn.Embedding)}

    def rescale(layer: nn.Module, args: tuple, kwargs: dict, output: Any) -> Any:
        if id(layer.weight) in settled or not isinstance(output, torch.Tensor):
            return output
        settled.add(id(layer.weight))
        rms = _rms(output)
        if rms is None or LOWEST_RMS <= rms <= HIGHEST_RMS:
            return output
        layer.weight.mul_(min(max(rms, LOWEST_RMS), HIGHEST_RMS) / rms)
        return layer.forward(*args, **kwargs)

    def set_statistics(norm: nn.Module, args: tuple) -> None:
        # Not each channel's true statistics: centring makes a deep random network chaotic.
        rms = _rms(args[0])
        if rms is not None and id(norm) not in settled:
            settled.add(id(norm))
            norm.running_mean.normal_(0, NOISE * rms)
            norm.running_var.uniform_(0.7 * rms**2, 1.4 * rms**2)

    hooks = [layer.register_forward_hook(rescale, with_kwargs=True) for layer in layers]
    for part in module.modules():
        if isinstance(getattr(part, "running_var", None), torch.Tensor):
            hooks.append(part.register_forward_pre_hook(set_statistics))
    try:
        run()
    finally:
        for hook in hooks:
            hook.remove()


def _rms(tensor: torch.Tensor) -> float | None:
    """None where no scale could help."""
    rms = tensor.float().square().mean().sqrt().item()
    return rms if 0 < rms < float("inf") else None
