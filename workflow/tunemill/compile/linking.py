"""Link a compiled model into a shared library, for this architecture or another."""

import platform
import shutil
from pathlib import Path

from tvm import relax

from tunemill.errors import TunemillError
from tunemill.targets.target import Target
from tunemill.targets.tvm_target import tvm_target

_ALIASES = {"arm64": "aarch64", "amd64": "x86_64"}


def _architecture(name: str) -> str:
    return _ALIASES.get(name.lower(), name.lower())


def linker(target: Target) -> str:
    """The compiler driver that links for the target. A C one will do: kernels hold no C++."""
    triple = str(tvm_target(target).host.attrs.get("mtriple", "")).replace("-unknown", "")
    foreign = triple and _architecture(triple.split("-")[0]) != _architecture(platform.machine())
    names = [f"{triple}-gcc", f"{triple}-cc"] if foreign else ["cc", "gcc", "clang"]
    if found := next(filter(None, map(shutil.which, names)), None):
        return found
    package = f"gcc-{triple.replace('_', '-')}" if foreign else "gcc"
    raise TunemillError(
        f"target {target.name} needs {names[0]} to link its bundle, and it is not on PATH; "
        f"install it (Debian's package is {package})"
    )


def link(executable: relax.VMExecutable, target: Target, path: Path) -> None:
    executable.export_library(str(path), cc=linker(target))
