"""A segment's machine code: its kernels' object file, and the virtual machine's library."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tvm
import tvm_ffi
from tvm import relax, tirx

from tunemill.backends.cpu.build import build_kernel, pipeline_for
from tunemill.backends.cpu.nest import ceil_div
from tunemill.compile.linking import linker
from tunemill.compile.native.library import run_tool
from tunemill.support.machine import usable_cpus
from tunemill.targets.nvcc import compiling_for
from tunemill.targets.target import Target
from tunemill.targets.tvm_target import tvm_target

_KERNELS_PER_MODULE = 4
"""Modules are built side by side. Their number does not follow the machine, so nor do the bytes."""
_MOST_THREADS = 8


def kernels_object(kernels: tvm.IRModule, target: Target) -> bytes:
    """For a processor. Empty if there are no kernels."""
    functions = sorted(kernels.functions_items(), key=lambda item: item[0].name_hint)
    if not (count := ceil_div(len(functions), _KERNELS_PER_MODULE)):
        return b""
    with tempfile.TemporaryDirectory() as scratch:

        def build(number: int) -> str:
            file = f"{scratch}/{number}.o"
            build_kernel(tvm.IRModule(dict(functions[number::count])), target).write_to_file(file)
            return file

        with ThreadPoolExecutor(min(usable_cpus(), _MOST_THREADS)) as threads:
            files = list(threads.map(build, range(count)))
        if count > 1:
            run_tool(Path(scratch), linker(target), "-r", "-nostdlib", *files, "-o", "all.o")
        return Path(scratch, "all.o" if count > 1 else "0.o").read_bytes()


def write_vm_library(
    module: tvm.IRModule, target: Target, executor: str, code: bytes, file: Path
) -> None:
    """Bytecode calls the kernels in `code` by their names. Anything else builds them with it."""
    planned, addons = _planning()(module), []
    with tempfile.TemporaryDirectory() as scratch:
        if code and executor == "bytecode":
            by_name = (tvm.ir.GlobalVar, lambda kernel: relax.ExternFunc(kernel.name_hint))
            main = tvm_ffi.structural_map(planned["main"], by_name)
            # With no function to build, TVM 0.27 would write the bytecode's object for the host.
            empty = tirx.PrimFunc([], tirx.Evaluate(0)).with_attr("global_symbol", "empty")
            planned = tvm.IRModule({"main": main, "empty": empty})
            addons.append(f"{scratch}/kernels.o")
            Path(addons[0]).write_bytes(code)
        pipelines = {"relax_pipeline": None, "tir_pipeline": pipeline_for(module)}
        with compiling_for(target.tvm):
            executable = relax.build(planned, tvm_target(target), exec_mode=executor, **pipelines)
        executable.export_library(
            str(file), addons=addons, cc=linker(target), workspace_dir=scratch
        )


def _planning() -> tvm.transform.Pass:
    """TVM's passes after legalization: a reshape stays a view, and memory is planned statically."""
    transform = relax.transform
    return tvm.transform.Sequential(
        [
            transform.ToNonDataflow(),
            transform.RemovePurityChecking(),
            transform.CallTIRRewrite(),
            transform.StaticPlanBlockMemory(),
            transform.LowerAllocTensor(),
            transform.LowerRuntimeBuiltin(),
            transform.VMShapeLower(),
            transform.AttachGlobalSymbol(),
        ]
    )
