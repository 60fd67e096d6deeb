"""Random weights that all affect the output, so that the accuracy gate notices a compiler's fault.

Models are initialised for training. Their biases are zero and their norms are the identity, so
dropping either changes nothing; heads and residual branches start at zero; and with batch norm's
initial statistics, MobileNet's outputs shrink to 1e-9.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from tunemill.bundle.nesting import OUTPUT, describe, flattener
from tunemill.models.calls import take_apart
from tunemill.models.sources.base import Call
from tunemill.models.variations import mirrored

NOISE = 0.1
BIAS_NOISE = 0.02
LOWEST_RMS, HIGHEST_RMS = 0.25, 2.0
"""Layers outside this range are scaled into it. Scaling all of them to 1 would sharpen attention
until rounding errors grow from layer to layer."""

CENTRINGS = (0.0, 0.5, 0.8)
"""The shares of each channel's mean that batch norm may remove, tried in turn. With too little, a
deep plain network's output stops depending on its input. With too much, gated networks such as
EfficientNet amplify rounding errors."""
ENOUGH_RESPONSE = 0.01
"""Another input must change an output by this share: 100 times the accuracy gate's tolerance."""

DENSE = (nn.Linear, nn.modules.conv._ConvNd)


@torch.no_grad()
def randomize_weights(module: nn.Module, example: Call) -> None:
    """Change the weights in place, calibrating them on the example."""
    for parameter in module.parameters():
        if parameter.is_floating_point():
            _vary_if_constant(parameter)
    layers = [part for part in module.modules() if isinstance(part, DENSE)]
    norms = [part for part in module.modules() if getattr(part, "running_var", None) is not None]
    biases = [layer.bias for layer in layers if isinstance(layer.bias, torch.Tensor)]
    for centring in CENTRINGS:
        # A bias would hide that the rest of a layer's output has shrunk to nothing.
        for bias in biases:
            bias.zero_()
        with ExitStack() as hooks:
            for hook in (*_rescaling_hooks(module, layers), *_statistics_hooks(norms, centring)):
                hooks.enter_context(hook)
            _run(module, example, torch.clone)
        for bias in biases:
            bias.normal_(0, BIAS_NOISE)
        if not norms or _responds(module, example):
            return


def _run(module: nn.Module, example: Call, change: Callable[[Any], Any]) -> list[torch.Tensor]:
    tensors, rebuild = take_apart(example)
    call = rebuild([change(tensor) for tensor in tensors])
    result = module(*call.args, **call.kwargs)
    return flattener(describe(result, OUTPUT), OUTPUT)(result)


def _responds(module: nn.Module, example: Call) -> bool:
    first = _run(module, example, torch.clone)
    second = _run(module, example, lambda tensor: mirrored(tensor).clone())
    for before, after in zip(first, second, strict=False):
        if before.shape != after.shape:
            return True
        if (_rms(after.float() - before.float()) or 0) > ENOUGH_RESPONSE * (_rms(before) or 0):
            return True
    return False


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


def _rescaling_hooks(module: nn.Module, layers: list[nn.Module]) -> list[RemovableHandle]:
    # A head tied to an embedding is left alone: scaling it would upset every layer before it.
    settled = {id(part.weight) for part in module.modules() if isinstance(part, nn.Embedding)}

    def rescale(layer: nn.Module, args: tuple, kwargs: dict, output: Any) -> Any:
        # A weight that is computed for each call, as under weight norm, cannot be scaled.
        if id(layer.weight) in settled or not isinstance(layer.weight, nn.Parameter):
            return output
        settled.add(id(layer.weight))
        rms = _rms(output) if isinstance(output, torch.Tensor) else None
        if rms is None or LOWEST_RMS <= rms <= HIGHEST_RMS:
            return output
        layer.weight.mul_(min(max(rms, LOWEST_RMS), HIGHEST_RMS) / rms)
        return layer.forward(*args, **kwargs)

    return [layer.register_forward_hook(rescale, with_kwargs=True) for layer in layers]


def _statistics_hooks(norms: list[nn.Module], centring: float) -> list[RemovableHandle]:
    waiting = set(norms)

    def set_statistics(norm: nn.Module, args: tuple) -> None:
        if norm not in waiting or not args or args[0].shape[1:2] != norm.running_mean.shape:
            return
        waiting.remove(norm)
        channels = args[0].transpose(0, 1).reshape(len(norm.running_mean), -1)
        mean = centring * channels.mean(1, keepdim=True)
        # All channels share one variance, since a channel may have only a single value.
        if (rms := _rms(channels - mean)) is not None:
            norm.running_mean.normal_(0, NOISE * rms).add_(mean[:, 0])
            norm.running_var.uniform_(0.7 * rms**2, 1.4 * rms**2)

    return [norm.register_forward_pre_hook(set_statistics) for norm in norms]


def _rms(tensor: torch.Tensor) -> float | None:
    """None if it is zero, infinite or NaN, which no scaling would change."""
    rms = tensor.float().square().mean().sqrt().item()
    return rms if 0 < rms < float("inf") else None
