"""The export stage: a model entry becomes a program, inputs and reference outputs."""

import contextlib
import errno
import logging
from collections.abc import Iterator
from pathlib import Path

import torch

from tunemill.errors import ModelError, Status, TunemillError
from tunemill.models import accuracy, dynamic, probes, references
from tunemill.models.build import build, save_state
from tunemill.models.calls import FlatModule, Tensors, signature_of, take_apart
from tunemill.models.entry import ModelEntry
from tunemill.models.exported import (
    INFO_FILE,
    PROGRAM_FILE,
    STATE_FILE,
    Case,
    ExportInfo,
    save_cases,
    save_samples,
)
from tunemill.runtime.structure import Signature
from tunemill.text import one_line

log = logging.getLogger(__name__)


@torch.no_grad()
def export(entry: ModelEntry, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    with _faults_as("fail_load"):
        loaded = build(entry)
        call = loaded.example(0)
        tensors, rebuild = take_apart(call)
    save_state(loaded.module, out / STATE_FILE)

    with _faults_as("fail_export"):
        spare = rebuild(references.copied(tuple(tensors)))
        result = loaded.module(*spare.args, **spare.kwargs)
        signature = signature_of(loaded.module, call, result, loaded.fills)
        module = FlatModule(loaded.module, signature)
        outputs = references.copied(tuple(signature.flatten_result(result)))
        first = Case(tuple(signature.bind(call.args, call.kwargs)), outputs)
        repeatable = accuracy.compare(references.run(module, first.inputs), outputs).passed

        def draw(index: int) -> Tensors:
            example = loaded.example(index)
            try:
                return tuple(signature.bind(example.args, example.kwargs))
            except TunemillError as error:  # as when a plain number among the inputs is random
                log.warning("dropped example %d, as %s", index, error)
                return first.inputs

        if entry.dynamic:
            signature = dynamic.with_dimensions(signature, entry.dynamic, entry.seed)
            samples, cases = probes.collect(module, signature, [first.inputs, draw(1), draw(2)])
            traced = dynamic.tracing_inputs(first.inputs, signature)
        else:
            samples, cases, traced = [], references.collect(module, first, draw), first.inputs

    refusal = _save_program(module, traced, signature, out / PROGRAM_FILE)
    if refusal and entry.dynamic:
        reason = f"torch.export cannot keep the dimensions symbolic ({one_line(refusal, 300)})"
        raise ModelError("fail_export", f"{reason}; change the model, or remove `dynamic`")
    save_cases(out, references.with_exact_outputs(module, cases))
    info = ExportInfo(
        entry=entry,
        signature=signature,
        cases=len(cases),
        refusal=refusal,
        repeatable=repeatable,
        torch_version=str(torch.__version__),
    )
    save_samples(out, info, [references.with_exact_outputs(module, cases) for cases in samples])
    info.write(out / INFO_FILE)


@contextlib.contextmanager
def _faults_as(status: Status) -> Iterator[None]:
    """A model's own code runs inside, and whatever that raises is the model's fault."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            raise
        log.exception("the model failed")
        raise ModelError(status, _reason(error)) from error


def _reason(error: BaseException) -> str:
    if isinstance(error, TunemillError):
        return one_line(str(error))
    first_paragraph = str(error).strip().partition("\n\n")[0]
    return one_line(f"{type(error).__name__}: {first_paragraph}")


def _save_program(
    module: FlatModule, inputs: Tensors, signature: Signature, file: Path
) -> str | None:
    """Returns why torch.export refused, if it did. The import stage then asks TorchDynamo."""
    try:
        if signature.dimensions:
            program = dynamic.export_program(module, references.copied(inputs), signature)
        else:
            program = torch.export.export(module, references.copied(inputs))
        _restore_module_paths(program)
        with file.open("wb") as stream:
            torch.export.save(program, stream)
    except OSError:
        raise
    except Exception as error:  # tracing runs the model's code, which may raise anything
        log.warning("torch.export refused the model", exc_info=True)
        file.unlink(missing_ok=True)
        return _reason(error)
    return None


def _restore_module_paths(program: torch.export.ExportedProgram) -> None:
    """Reports name modules as the user knows them, without the flat wrapper around the model."""
    for node in program.graph.nodes:
        stack = node.meta.get("nn_module_stack")
        if stack:
            node.meta["nn_module_stack"] = {
                key: (path.partition(".")[2], cls) for key, (path, cls) in stack.items()
            }
