"""`tunemill graph`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tunemill.cli.tables import JsonOption, print_rows
from tunemill.errors import TunemillError
from tunemill.support.quick_import import import_tvm_without_torch

if TYPE_CHECKING:
    from tunemill.extract.views import Buffer


def graph(
    folder: Annotated[Path, typer.Argument(help="A folder results/lowered/TARGET/MODEL.")],
    as_json: JsonOption = False,
) -> None:
    """Print a model's kernel calls in order, with their tensors, number types and task ids."""
    import_tvm_without_torch()
    from tunemill.backends.spaces import kernel_of
    from tunemill.extract.lowered import LOWERED_FILE, LoweredModel

    if not (folder / LOWERED_FILE).is_file():
        raise TunemillError(f"{folder} has no {LOWERED_FILE}; give results/lowered/TARGET/MODEL")
    rows = []
    for segment, lowered in LoweredModel.read(folder / LOWERED_FILE).segments.items():
        kernels = {id: kernel_of(task) for id, task in lowered.tasks.items()}
        for call in lowered.calls:
            outputs = zip(call.outputs, kernels[call.task].output_shapes, strict=True)
            rows.append(
                {
                    "segment": segment,
                    "kernel": lowered.tasks[call.task].name,
                    "task": call.task,
                    "precision": kernels[call.task].precision,
                    "inputs": [_tensor(view.buffer, view.shape) for view in call.inputs],
                    "outputs": [_tensor(buffer, shape) for buffer, shape in outputs],
                    "modules": [module for module in call.modules if module],
                }
            )
    print_rows(rows, as_json)


def _tensor(buffer: "Buffer", shape: tuple[int, ...]) -> str:
    """Such as `t7 float32[1x16x8]`, or `c3 ...` for a constant."""
    whole = buffer.within[0] if buffer.within else buffer
    name = f"{'c' if whole.source else 't'}{whole.number}"
    return f"{name} {buffer.dtype}[{'x'.join(map(str, shape))}]"
