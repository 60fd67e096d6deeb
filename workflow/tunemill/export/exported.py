"""The export stage's folder. Only the methods that return torch objects import torch."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import Field

from tunemill.accuracy.cases import Case, CaseSet
from tunemill.accuracy.numbers import as_array
from tunemill.bundle.dimensions import describe_sizes, sample_sizes
from tunemill.bundle.structure import Signature, TensorInfo
from tunemill.bundle.weights import map_weights, save_weights
from tunemill.models.entry import ModelEntry
from tunemill.models.programs import load_program, undefined_operators
from tunemill.support.records import Record

if TYPE_CHECKING:
    from torch import nn
    from torch.export import ExportedProgram

INFO_FILE = "export.json"
PROGRAM_FILE = "program.pt2"
STATE_FILE = "state.pt"
CASES_FOLDER = "cases"
SAMPLES_FOLDER = "samples"
SHAPES_SHOWN = 3


class ExportInfo(Record):
    FORMAT = "tunemill-export"
    VERSION = 2

    entry: ModelEntry
    signature: Signature
    cases: int
    refusal: str | None
    """Why there is no program: what torch.export said."""
    repeatable: bool
    """Whether PyTorch itself gives one answer for one input."""
    torch_version: str
    sizes: str = ""
    """A dynamic sample's sizes, if `shape` would otherwise read the same as another sample's."""
    hard_cases: tuple[str, ...] = ()
    """What each of the padded, constant and extreme inputs holds. They follow the other cases."""
    skipped_outputs: dict[str, tuple[int, ...]] = Field(default_factory=dict)
    """For each of those, the outputs that are not compared."""
    steady_outputs: tuple[int, ...] | None = None
    """The outputs that may be the same for every input. None if they were not looked for."""
    uses_autograd: bool = False
    """Whether the model takes gradients inside `forward`, which inference mode does not allow."""

    @property
    def shape(self) -> str:
        """The inputs' distinct shapes, as tables show them."""
        sizes = ("x".join(map(str, tensor.shape)) or "scalar" for tensor in self.signature.inputs)
        distinct = list(dict.fromkeys(sizes))
        shown = distinct[:SHAPES_SHOWN] + ["..."] * (len(distinct) > SHAPES_SHOWN)
        return " ".join([*shown, *[f"at {self.sizes}"] * bool(self.sizes)]) or "none"


class Exported:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.info = ExportInfo.read(folder / INFO_FILE)

    @property
    def samples(self) -> list[Path]:
        """For each sample of the symbolic dimensions, the folder of a static export at its sizes.

        This folder's own cases are then at the other sizes that a bundle is checked at.
        """
        dimensions = self.info.signature.dimensions
        count = len(sample_sizes(dimensions)) if dimensions else 0
        return [self.folder / SAMPLES_FOLDER / str(index) for index in range(count)]

    def program(self) -> "ExportedProgram | None":
        """It takes flat inputs and returns flat outputs. None if torch.export refused."""
        if self.info.refusal is not None:
            return None
        self.define_operators()
        return load_program(self.folder / PROGRAM_FILE)

    def define_operators(self) -> None:
        """Custom operators exist only in a process that has run the model's own code."""
        if self.info.refusal is None and undefined_operators(self.folder / PROGRAM_FILE):
            self.module()

    def module(self) -> "nn.Module":
        """The model itself, built again by its source and given the exported weights."""
        from tunemill.models.build import build

        return build(self.info.entry, state=self.folder / STATE_FILE).module

    def flat_module(self) -> "nn.Module":
        """The model behind the same flat call as the program's."""
        from tunemill.models.calls import FlatModule

        return FlatModule(self.module(), self.info.signature)

    def arrays(self) -> list[Case]:
        """The cases as NumPy arrays. The first is the one to time."""
        return [self._case(index) for index in range(self.info.cases)]

    def case_set(self) -> CaseSet:
        """All the cases as NumPy arrays, with the padded, constant and extreme ones."""
        skipped = self.info.skipped_outputs
        hard = {
            name: replace(self._case(index), skipped_outputs=skipped.get(name, ()))
            for index, name in enumerate(self.info.hard_cases, start=self.info.cases)
        }
        return CaseSet(self.arrays(), hard, self.info.steady_outputs)

    def _case(self, index: int) -> Case:
        inputs, outputs = len(self.info.signature.inputs), len(self.info.signature.outputs)
        arrays = tuple(map_weights(self.folder / CASES_FOLDER, str(index)))
        answers = arrays[inputs:]
        return Case(arrays[:inputs], answers[:outputs], answers[outputs:] or None)

    def cases(self) -> list[Case]:
        """The cases as torch tensors."""
        from tunemill.runtime.tensors import to_torch

        return [case.converted(to_torch) for case in self.arrays()]


def save_samples(out: Path, whole: ExportInfo, samples: Sequence[CaseSet]) -> None:
    """Writes each sample as a static export, which the benchmark then treats like any other."""
    infos = [_sample_info(whole, case_set.cases) for case_set in samples]
    are_alike = len({info.shape for info in infos}) < len(infos)
    all_sizes = sample_sizes(whole.signature.dimensions)
    for index, (info, case_set) in enumerate(zip(infos, samples, strict=True)):
        folder = out / SAMPLES_FOLDER / str(index)
        sizes = describe_sizes(all_sizes[index]) if are_alike else ""
        save_cases(folder, info.model_copy(update={"sizes": sizes}), case_set)
        (folder / STATE_FILE).symlink_to(Path("..", "..", STATE_FILE))


def _sample_info(whole: ExportInfo, cases: Sequence[Case]) -> ExportInfo:
    def sized(infos: Sequence[TensorInfo], tensors: Sequence[Any]) -> tuple[TensorInfo, ...]:
        pairs = zip(infos, tensors, strict=True)
        return tuple(replace(info, shape=tuple(each.shape)) for info, each in pairs)

    signature = Signature(
        parameters=whole.signature.parameters,
        returns=whole.signature.returns,
        inputs=sized(whole.signature.inputs, cases[0].inputs),
        outputs=sized(whole.signature.outputs, cases[0].outputs),
    )
    refusal = "a sample has no program of its own"
    return whole.model_copy(update={"signature": signature, "refusal": refusal})


def save_cases(out: Path, info: ExportInfo, case_set: CaseSet) -> None:
    """Writes the cases, and then `info` with their description."""
    for index, case in enumerate([*case_set.cases, *case_set.hard.values()]):
        tensors = (*case.inputs, *case.outputs, *(case.exact or ()))
        save_weights(out / CASES_FOLDER, str(index), [as_array(tensor) for tensor in tensors])
    description = {
        "cases": len(case_set.cases),
        "hard_cases": tuple(case_set.hard),
        "skipped_outputs": {name: case.skipped_outputs for name, case in case_set.hard.items()},
        "steady_outputs": case_set.steady_outputs,
    }
    info.model_copy(update=description).write(out / INFO_FILE)
