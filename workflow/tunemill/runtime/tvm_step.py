"""Runs a compiled segment. Everything that can be prepared is, as this is the path of each call."""

import tempfile
import threading
import uuid
from pathlib import Path
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm.runtime.vm import VirtualMachine

from tunemill.runtime.bundle import library_file
from tunemill.runtime.tensors import Array, from_tvm, to_numpy, to_torch, to_tvm
from tunemill.runtime.threads import use_threads
from tunemill.runtime.weights import ALIGNMENT, arena, read_weights

_CHEAPER_TO_COPY = 4096
"""Up to this many bytes, copying an array takes less time than describing it through DLPack."""


class _Caller:
    """What one calling thread has to itself, as a virtual machine is not reentrant."""

    def __init__(self, library: tvm_ffi.Module, device: tvm_ffi.Device) -> None:
        self.machine = VirtualMachine(library, device)
        self.main = self.machine["main"]
        self._staging: dict[int, tuple[np.ndarray, tvm_ffi.Tensor]] = {}

    def argument(self, position: int, value: Array) -> tvm_ffi.Tensor:
        """The caller's own memory if kernels can read it as it lies, else an aligned copy."""
        if type(value) is np.ndarray:
            if value.nbytes > _CHEAPER_TO_COPY and value.flags.carray:
                tensor = to_tvm(value)
                if tensor.data_ptr() % ALIGNMENT == 0:
                    return tensor
        elif value.is_contiguous() and value.data_ptr() % ALIGNMENT == 0 and not value.is_neg():
            return tvm_ffi.from_dlpack(value.detach() if value.requires_grad else value)
        else:
            value = to_numpy(value)
        if position not in self._staging:
            buffer = arena(value.nbytes).view(value.dtype).reshape(value.shape)
            self._staging[position] = buffer, to_tvm(buffer)
        buffer, tensor = self._staging[position]
        buffer[...] = value
        return tensor


class TvmStep:
    def __init__(
        self, bundle: Path, name: str, outputs: int, device: tvm_ffi.Device, threads: int
    ) -> None:
        self._outputs = range(outputs)
        self._device = device
        self._on_cpu = device == tvm.cpu()
        self._threads = threads
        self._library = _load_library(library_file(bundle, name))
        weights = [to_tvm(array) for array in read_weights(bundle, name)]
        self._weights = tvm_ffi.Array(
            weights if self._on_cpu else [w.copyto(device) for w in weights]
        )
        self._local = threading.local()

    @property
    def machine(self) -> VirtualMachine:
        return self._caller().machine

    def __call__(self, inputs: list[Array], as_torch: bool) -> list[Array]:
        caller = self._caller()
        use_threads(self._threads)
        arguments = [caller.argument(position, value) for position, value in enumerate(inputs)]
        if not self._on_cpu:
            arguments = [argument.copyto(self._device) for argument in arguments]
        results = caller.main(*arguments, self._weights)

        outputs = []
        in_use = [argument.data_ptr() for argument in arguments]
        for index in self._outputs:
            tensor = results[index]
            # A reshape shares its operand's memory, which the caller or the next call may reuse.
            if not self._on_cpu or tensor.data_ptr() in in_use:
                tensor = tensor.copyto(tvm.cpu())
            in_use.append(tensor.data_ptr())
            array = from_tvm(tensor)
            outputs.append(to_torch(array) if as_torch else array)
        return outputs

    def _caller(self) -> _Caller:
        try:
            return self._local.caller
        except AttributeError:
            self._local.caller = _Caller(self._library, self._device)
            return self._local.caller


def _load_library(file: Path) -> Any:
    """The loader knows a library by its path, and would return the old code of a rebuilt bundle."""
    with tempfile.TemporaryDirectory() as folder:
        link = Path(folder, f"{uuid.uuid4().hex}.so")
        link.symlink_to(file.resolve())
        return tvm_ffi.get_global_func("ffi.ModuleLoadFromFile")(str(link))
