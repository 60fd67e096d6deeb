"""One stand-alone benchmark script per kernel, for a bug report or for work on a schedule."""

import base64
import re
import zlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import jinja2
import tvm

from tunemill.backends.cpu.build import OWN_KERNEL, lowering_passes
from tunemill.benchmark.kernels.alone import BoundKernel, Evaluator
from tunemill.bundle.kernels import Argument
from tunemill.support.records import write_atomically
from tunemill.targets.target import Target
from tunemill.targets.tvm_target import tvm_target

_TEMPLATE = Path(__file__).with_name("script.py.j2")
_IMPORT = re.compile(r"^# ((?:from|import) .*)$", re.MULTILINE)


def write_scripts(
    kernels: Sequence[BoundKernel], target: Target, evaluator: Evaluator, folder: Path
) -> list[Path]:
    template = jinja2.Template(_TEMPLATE.read_text(), trim_blocks=True, keep_trailing_newline=True)
    taken: Counter[str] = Counter()
    paths = []
    for kernel in kernels:
        # Without the prefix, a script called copy.py would hide Python's module of that name.
        stem = "kernel_" + re.sub(r"\W", "_", kernel.facts.name)[:120]
        taken[stem] += 1
        paths.append(folder / (f"{stem}.py" if taken[stem] == 1 else f"{stem}-{taken[stem]}.py"))
        arguments = [
            (each.shape, each.dtype, *kernel.value_ranges[at])
            if isinstance(each, Argument)
            else each
            for at, each in enumerate(kernel.arguments)
        ]
        script = template.render(
            **_tvmscript(kernel),
            as_built=_as_built(kernel, target),
            name=repr(kernel.facts.name),
            modules=repr(kernel.facts.modules),
            target=repr(target.tvm),
            threads=target.threads,
            flops=kernel.facts.flops,
            arguments=map(repr, arguments),
            evaluator=repr(evaluator.keywords),
        )
        write_atomically(paths[-1], script)
    return paths


def _tvmscript(kernel: BoundKernel) -> dict[str, str]:
    """The printer gives the imports that its text needs as comments."""
    text = kernel.module["main"].script()
    return {"imports": "\n".join(_IMPORT.findall(text)), "scheduled": _IMPORT.sub("", text).strip()}


def _as_built(kernel: BoundKernel, target: Target) -> str:
    """After our passes, as JSON: TVM 0.27 cannot parse the TVMScript of a prefetch."""
    function = kernel.module["main"]
    if OWN_KERNEL in function.attrs:
        passes = [tvm.tirx.transform.BindTarget(tvm_target(target)), *lowering_passes()]
        function = tvm.transform.Sequential(passes)(kernel.module)["main"].without_attr("target")
    return base64.encodebytes(zlib.compress(tvm.ir.save_json(function).encode())).decode()
