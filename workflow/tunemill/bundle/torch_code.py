"""The format of a segment that stays in PyTorch: a list of operator calls, and no pickle."""

from pathlib import Path
from typing import Any

from tunemill.support.records import Record, Value


class Instruction(Value):
    target: str
    """`module:attribute`, as in `torch:ops.aten.sort.default`."""
    args: list[Any]
    kwargs: dict[str, Any]
    """Each argument is plain JSON, or a mapping of one key that says what its value stands for."""


class Function(Value):
    """Its inputs fill the first registers, and each instruction fills the next."""

    instructions: tuple[Instruction, ...]
    result: Any


class TorchCode(Record):
    FORMAT = "tunemill-torch-code"

    main: Function


def code_file(folder: Path, segment: str) -> Path:
    return folder / f"{segment}.torch.json"
