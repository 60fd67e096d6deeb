"""Views of one piece of memory as a NumPy array and as a TVM tensor."""

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np
import tvm_ffi

from tunemill.runtime.tensors import ADD_ON


def to_tvm(array: np.ndarray) -> tvm_ffi.Tensor:
    """The array must be contiguous, writable and aligned."""
    if array.dtype.isbuiltin != ADD_ON:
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
