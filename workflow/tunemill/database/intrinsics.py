"""Load the tensor intrinsics that one target's rules name, and no others.

In TVM 0.27, importing any part of `tvm.s_tir.tensor_intrin` parses every target's intrinsics,
which takes tens of seconds. So the package is entered without running its `__init__`.
"""

import importlib
import importlib.util
import sys

import tvm

_PACKAGE = "tvm.s_tir.tensor_intrin"
_BY_ARCHITECTURE = {"aarch64": "arm_cpu", "arm": "arm_cpu", "riscv": "riscv_cpu", "x86": "x86"}


def load_intrinsics(target: tvm.target.Target) -> None:
    name = _module_for(target)
    if name is None or f"{_PACKAGE}.{name}" in sys.modules:
        return
    spec = importlib.util.find_spec(_PACKAGE)
    assert spec is not None
    sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
    try:
        importlib.import_module(f"{_PACKAGE}.{name}")
    finally:
        # Whoever imports the package later gets the whole of it.
        del sys.modules[_PACKAGE]


def _module_for(target: tvm.target.Target) -> str | None:
    if target.kind.name != "llvm":
        return target.kind.name if target.kind.name in ("cuda", "hexagon") else None
    triple = str(target.attrs.get("mtriple") or tvm.target.codegen.llvm_get_system_triple())
    return next((name for key, name in _BY_ARCHITECTURE.items() if triple.startswith(key)), None)
