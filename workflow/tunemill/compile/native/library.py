"""Links a bundle's kernels and tables with the runtime in c/."""

import contextlib
import functools
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from tunemill.bundle.files import C_FILES, MODEL_LIBRARY, STEPS_LIBRARY
from tunemill.bundle.program import Program
from tunemill.compile.linking import linker
from tunemill.compile.native.entries import model_entry, step_entry
from tunemill.compile.native.plan import CompiledSegment
from tunemill.compile.native.tables import symbol_of, tables_source
from tunemill.errors import TunemillError
from tunemill.support.caches import cache_folder
from tunemill.support.records import digest, write_atomically
from tunemill.support.text import one_line
from tunemill.targets.target import Target

SOURCES = Path(__file__).with_name("c")
FLAGS: tuple[str, ...] = ("-std=gnu11", "-fPIC", "-fvisibility=hidden", "-pthread", "-pipe")
"""No instruction sets: the runtime must start on a processor that lacks the kernels', to say so."""

_EXPORTS = "{ global: tunemill_*; local: *; };"


def write_library(
    program: Program,
    segments: Mapping[str, CompiledSegment],
    target: Target,
    bundle: Path,
    only_steps: bool,
) -> None:
    """The weights must be in the bundle, as the library holds their checksums."""
    needs_python = program.graph is None or any(step.kind == "torch" for step in program.steps)
    if only_steps or needs_python:
        name, entries = STEPS_LIBRARY, [step_entry(each, bundle) for each in segments.values()]
    else:
        name, entries = MODEL_LIBRARY, [model_entry(program, segments, bundle)]
        for file in C_FILES:
            shutil.copyfile(SOURCES / file, bundle / file)
    if not entries:
        return
    compiler = linker(target)
    kernels = [kernel for segment in segments.values() for kernel in segment.kernels]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "tables.c").write_text(tables_source(entries, kernels, target, bundle))
        (folder / "runtime.o").write_bytes(_runtime_object(compiler, FLAGS))
        (folder / "exports").write_text(_EXPORTS)
        objects = [
            _kernel_object(each, compiler, folder) for each in segments.values() if each.code
        ]
        options = f"-Wl,--version-script=exports,-Bsymbolic,-z,defs,-z,noexecstack,-soname,{name}"
        inputs = [f"-I{SOURCES}", "tables.c", "runtime.o", *objects, "-lm", "-ldl"]
        run_tool(folder, compiler, *FLAGS, "-shared", options, *inputs, "-o", name)
        shutil.move(folder / name, bundle / name)


def _kernel_object(segment: CompiledSegment, compiler: str, folder: Path) -> str:
    file = folder / f"{segment.name}.o"
    file.write_bytes(segment.code)
    names = (f"__tvm_ffi_{kernel.name} {symbol_of(kernel)}\n" for kernel in segment.kernels)
    (folder / "names").write_text("".join(names))
    run_tool(folder, _objcopy(compiler), "--redefine-syms=names", file.name)
    return file.name


@functools.cache
def _objcopy(compiler: str) -> str:
    return run_tool(SOURCES, compiler, "-print-prog-name=objcopy").strip()


@functools.cache
def _runtime_object(compiler: str, flags: tuple[str, ...]) -> bytes:
    """It is the same in every bundle, and takes longer to compile than a small model does."""
    files = sorted(SOURCES.glob("*.[ch]"))
    identity = repr((run_tool(SOURCES, compiler, "--version"), Path(compiler).name, flags)).encode()
    cached = cache_folder("runtime") / digest(identity + b"".join(map(Path.read_bytes, files)))
    # A cache that is missing, damaged or read-only costs time and nothing else.
    for file in cached.parent.glob(f"{cached.name}-*.o"):
        with contextlib.suppress(OSError):
            if file.stem.endswith(digest(code := file.read_bytes())):
                return code
    sources = [str(file) for file in files if file.suffix == ".c" and file.name not in C_FILES]
    with tempfile.TemporaryDirectory() as folder:
        run_tool(
            Path(folder), compiler, *flags, "-O2", "-r", "-nostdlib", *sources, "-o", "runtime.o"
        )
        code = Path(folder, "runtime.o").read_bytes()
    with contextlib.suppress(OSError):
        write_atomically(cached.with_name(f"{cached.name}-{digest(code)}.o"), code)
    return code


def run_tool(folder: Path, *command: str) -> str:
    try:
        return subprocess.run(
            command, cwd=folder, capture_output=True, text=True, check=True
        ).stdout
    except (subprocess.CalledProcessError, FileNotFoundError) as error:
        cause = one_line(getattr(error, "stderr", "") or str(error))
        raise TunemillError(
            f"{command[0]} could not build the bundle's library: {cause}; install the C library's "
            "headers and binutils for the target (Debian's libc6-dev and binutils)"
        ) from error
