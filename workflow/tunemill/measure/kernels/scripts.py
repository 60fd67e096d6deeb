"""One stand-alone benchmark script per kernel, for a bug report or for work on a schedule."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import jinja2

from tunemill.compiler.kernels import Argument
from tunemill.measure.kernels.alone import Evaluator, Kernel
from tunemill.records import write_atomically
from tunemill.target import Target

_TEMPLATE = Path(__file__).with_name("script.py.j2")


def write_scripts(
    kernels: Sequence[Kernel], target: Target, evaluator: Evaluator, folder: Path
) -> list[Path]:
    template = jinja2.Template(_TEMPLATE.read_text(), trim_blocks=True, keep_trailing_newline=True)
    taken: Counter[str] = Counter()
    paths = []
    for kernel in kernels:
        # The prefix keeps a kernel called `copy` from hiding Python's own from its neighbours.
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
            source=_tvmscript(kernel),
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


def _tvmscript(kernel: Kernel) -> str:
    """The printer comments out the imports that its own text needs."""
    return re.sub(r"^# (?=from |import )", "", kernel.module["main"].script(), flags=re.MULTILINE)
