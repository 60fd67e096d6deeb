"""The Relax segments of an imported model, for the stages that run without PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import tvm

from tunemill.bundle.program import PROGRAM_FILE, Program
from tunemill.bundle.weights import map_weights, save_weights
from tunemill.support.records import Record, write_atomically


class Origins(Record):
    FORMAT = "tunemill-origins"

    modules: dict[str, str]


@dataclass(frozen=True)
class RelaxSegment:
    folder: Path
    name: str
    gives_tasks: bool = True
    """False in the programs that serve a dynamic model between its samples."""
    is_dynamic: bool = False
    """Whether the programs for other sizes share its weights."""

    def module(self) -> tvm.IRModule:
        """`main(*inputs, *weights)`: one dataflow block that returns a tuple."""
        return tvm.ir.load_json(self._file("relax").read_text(encoding="utf-8"))

    def weights(self) -> list[np.ndarray]:
        return map_weights(self.folder, self.name)

    @cached_property
    def modules(self) -> dict[str, str]:
        """The path of the PyTorch module behind each variable that `main` binds."""
        return Origins.read(self._file("origins")).modules

    def save(
        self, module: tvm.IRModule, weights: Sequence[np.ndarray], modules: dict[str, str]
    ) -> None:
        write_atomically(self._file("relax"), tvm.ir.save_json(module))
        save_weights(self.folder, self.name, weights)
        Origins(modules=modules).write(self._file("origins"))

    def _file(self, kind: str) -> Path:
        return self.folder / f"{self.name}.{kind}.json"


def tvm_segments(imported: Path) -> list[RelaxSegment]:
    program = Program.read(imported / PROGRAM_FILE)
    untuned = program.untuned_steps
    names = (step.name for step in program.steps if step.kind == "tvm")
    is_dynamic = bool(program.dynamic)
    return [RelaxSegment(imported, name, name not in untuned, is_dynamic) for name in names]
