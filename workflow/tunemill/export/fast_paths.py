"""Makes torch.export follow the fast paths that PyTorch's transformer modules take in inference.

Those paths call fused operators, which tracing avoids, and which answer differently: any mask value
but zero hides its key, `is_causal` is ignored, a query that sees no key gives NaN, and GELU is
always the exact one. Here PyTorch's own code chooses the path, and the operators are written out.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tunemill.runtime import padded_encoder

_KEY_PADDING = 1
"""The `mask_type` of a mask [batch, keys]. The other is [batch, heads, queries, keys]."""


@contextlib.contextmanager
def as_in_eager() -> Iterator[None]:
    with (
        mock.patch.object(nn.TransformerEncoder, "forward", padded_encoder.forward),
        mock.patch.object(torch.overrides, "has_torch_function", _has_tensor_subclass),
        mock.patch.object(nn.modules.activation, "_is_make_fx_tracing", lambda: False),
        Unfused(),
    ):
        yield


def _has_tensor_subclass(args: Iterable[Any]) -> bool:
    """What `has_torch_function` says in eager. Under a tracer's modes it is always true."""
    disabled = torch._C._disabled_torch_function_impl
    kinds = {type(arg) for arg in args} - {Tensor}
    return any(getattr(kind, "__torch_function__", disabled) is not disabled for kind in kinds)


class Unfused(TorchFunctionMode):
    """Writes out the fused operators, which the importer would leave to PyTorch."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._native_multi_head_attention:
            func = _attention
        elif func is torch._transformer_encoder_layer_fwd:
            func = _encoder_layer
        return func(*args, **kwargs or {})


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    # PyTorch projects query, key and value together if they are one object, so keep them one.
    swapped = {id(each): each.transpose(1, 0) for each in (query, key, value)}
    masks = {} if mask is None else _masks(mask, mask_type, query.dtype)
    output, weights = functional.multi_head_attention_forward(
        swapped[id(query)],
        swapped[id(key)],
        swapped[id(value)],
        width,
        heads,
        in_weight,
        in_bias,
        bias_k=None,
        bias_v=None,
        add_zero_attn=False,
        dropout_p=0.0,
        out_proj_weight=out_weight,
        out_proj_bias=out_bias,
        training=False,
        need_weights=need_weights,
        average_attn_weights=average_attn_weights,
        **masks,
    )
    return output.transpose(1, 0).contiguous(), weights


def _masks(mask: Tensor, mask_type: int | None, dtype: torch.dtype) -> dict[str, Any]:
    """The mask as the unfused attention takes it."""
    if mask_type == _KEY_PADDING:
        return {"key_padding_mask": _bias(mask, dtype)}
    is_shared = mask.dim() == 4 and all(
        statically_known_true(mask.stride(axis) == 0) or statically_known_true(size == 1)
        for axis, size in enumerate(mask.shape[:2])
    )
    bias = _bias(mask[0, 0] if is_shared else mask, dtype)
    return {"attn_mask": bias if bias.dim() == 2 else bias.flatten(0, 1)}


def _bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """What is added to the scores. It is NaN for a query that sees no key."""
    hidden = mask != 0
    bias = torch.zeros_like(hidden, dtype=dtype).masked_fill(hidden, -math.inf)
    return bias.masked_fill(hidden.all(-1, keepdim=True), math.nan)


def _encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm_weight_1: Tensor,
    norm_bias_1: Tensor,
    norm_weight_2: Tensor,
    norm_bias_2: Tensor,
    weight_1: Tensor,
    bias_1: Tensor,
    weight_2: Tensor,
    bias_2: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        projections = in_weight, in_bias, out_weight, out_bias
        return _attention(x, x, x, width, heads, *projections, mask, False, True, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = functional.linear(x, weight_1, bias_1)
        hidden = functional.gelu(hidden) if use_gelu else functional.relu(hidden)
        return functional.linear(hidden, weight_2, bias_2)

    blocks = (attend, norm_weight_1, norm_bias_1), (feed_forward, norm_weight_2, norm_bias_2)
    for block, weight, bias in blocks:
        if norm_first:
            x = x + block(functional.layer_norm(x, [width], weight, bias, eps))
        else:
            x = functional.layer_norm(x + block(x), [width], weight, bias, eps)
    return x
