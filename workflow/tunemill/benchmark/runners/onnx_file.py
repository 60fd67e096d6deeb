"""The model as an ONNX file, exported once for all the runners that read one."""

from pathlib import Path

from filelock import FileLock

from tunemill.benchmark.runners.base import RunnerSpec, require
from tunemill.errors import ModelError
from tunemill.export.exported import Exported


def input_name(position: int) -> str:
    return f"input_{position}"


def onnx_file(spec: RunnerSpec, opset: int | None = None) -> Path:
    require("onnxscript", "onnx onnxscript")
    path = spec.scratch / f"opset-{opset or 'default'}.onnx"
    whole = path.with_suffix(".whole")
    with FileLock(path.with_suffix(".lock")):
        if not whole.exists():
            _export(spec.exported, path, opset)
            whole.touch()
    return path


def has_attention(path: Path) -> bool:
    import onnx

    operators = [node.op_type for node in onnx.load(path, load_external_data=False).graph.node]
    return "Softmax" in operators and "MatMul" in operators[operators.index("Softmax") :]


def _export(exported: Exported, path: Path, opset: int | None) -> None:
    import torch

    inputs = tuple(exported.cases()[0].inputs)
    program = exported.program()
    try:
        torch.onnx.export(
            exported.flat_module() if program is None else program,
            inputs,
            path,
            input_names=[input_name(position) for position in range(len(inputs))],
            opset_version=opset,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        # The exporter's own message is a page of advice; the cause is at the end of the chain.
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise ModelError("fail_export", f"the export to ONNX failed: {cause}") from error
