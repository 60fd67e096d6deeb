"""Views of one piece of memory as a NumPy array, a torch tensor or a TVM tensor.

NumPy cannot pass bfloat16 through DLPack, so such types cross as integers of the same width.
"""

import functools
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np
import tvm_ffi

Array = Any
"""A NumPy array or a torch tensor. Naming the second would import torch."""

_ADD_ON = 2
"""`dtype.isbuiltin` of the types that ml_dtypes adds to NumPy."""


@functools.cache
def dtype_name(dtype: Any) -> str:
    """The name that NumPy, PyTorch and TVM agree on."""
    return str(dtype).removeprefix("torch.")


def to_numpy(tensor: Array) -> np.ndarray:
    import torch

    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    dtype = np.dtype(dtype_name(tensor.dtype))
    if dtype.isbuiltin != _ADD_ON:
        return tensor.numpy()
    return tensor.view(getattr(torch, f"int{8 * dtype.itemsize}")).numpy().view(dtype)


def to_torch(array: np.ndarray) -> Array:
    import torch

    if not array.flags.writeable or min(array.strides, default=0) < 0:
        array = array.copy()
    if array.dtype.isbuiltin != _ADD_ON:
        return torch.from_numpy(array)
    bits = torch.from_numpy(array.view(f"int{8 * array.itemsize}"))
    return bits.view(getattr(torch, array.dtype.name))


def to_tvm(array: np.ndarray) -> tvm_ffi.Tensor:
    """The array must be contiguous, writable and aligned."""
    if array.dtype.isbuiltin != _ADD_ON:
        return tvm_ffi.from_dlpack(array)
    bits = tvm_ffi.from_dlpack(array.view(f"int{8 * array.itemsize}"))
    return _retyped(bits, array.dtype.name)


def from_tvm(tensor: tvm_ffi.Tensor) -> np.ndarray:
    if tensor.dtype != "bfloat16":
        return np.from_dlpack(tensor)
    return np.from_dlpack(_retyped(tensor, "int16")).view("bfloat16")


def _retyped(tensor: tvm_ffi.Tensor, dtype: str) -> tvm_ffi.Tensor:
    create_view = tvm_ffi.get_global_func("runtime.TVMTensorCreateView")
    return create_view(tensor, tvm_ffi.Shape(tensor.shape), tvm_ffi.dtype(dtype), 0)
