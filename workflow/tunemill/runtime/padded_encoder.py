"""`nn.TransformerEncoder` on a padded batch, in a form that tracers can follow.

In inference, eager drops the padded positions by way of a nested tensor, and puts zeros in their
place. Under torch.export and TorchDynamo, PyTorch 2.14 computes values for them instead.
"""

import math
import types

import torch
from torch import nn

_original = nn.TransformerEncoder.forward
_forward = types.FunctionType(_original.__code__, _original.__globals__)
"""A copy, since TorchDynamo is told to trace our `forward` wherever it meets the original."""


def forward(
    self: nn.TransformerEncoder,
    src: torch.Tensor,
    mask: torch.Tensor | None = None,
    src_key_padding_mask: torch.Tensor | None = None,
    is_causal: bool | None = None,
) -> torch.Tensor:
    padding = src_key_padding_mask
    if padding is None or mask is not None or not _drops_padding(self, src):
        return _forward(self, src, mask, padding, is_causal)
    marked = padding.bool()
    lengths = (~marked).sum(1, keepdim=True)
    dropped = torch.arange(src.shape[1], device=src.device) >= lengths
    if getattr(self, "mask_check", True):
        # If any row has padding before its last token, nothing is dropped from the whole batch.
        dropped = dropped & ~(dropped != marked).any()
        if padding.is_floating_point():
            padding = padding.masked_fill(dropped, -math.inf)
    else:
        padding = dropped
    # Eager never reads the dropped positions, which may hold NaN.
    states = src.masked_fill(dropped[..., None], 0)
    for layer in self.layers:
        states = layer(
            states, src_mask=None, is_causal=is_causal is True, src_key_padding_mask=padding
        )
    states = states.masked_fill(dropped[..., None], 0)
    return states if self.norm is None else self.norm(states)


def _drops_padding(encoder: nn.TransformerEncoder, src: torch.Tensor) -> bool:
    first = encoder.layers[0]
    needs_gradients = torch.is_grad_enabled() and any(
        tensor.requires_grad for tensor in (src, *first.parameters())
    )
    return (
        torch.backends.mha.get_fastpath_enabled()
        and getattr(encoder, "use_nested_tensor", False)
        and src.dim() == 3
        and not (first.training or src.is_nested or torch.is_autocast_enabled() or needs_gradients)
    )


def use_in_dynamo() -> None:
    """Makes TorchDynamo trace our `forward` from now on. A backend is called too late to do it.

    Eager calls and TorchScript are not affected. `substitute_in_graph` does not reach methods.
    """
    vars(_original)["_torchdynamo_inline"] = forward
