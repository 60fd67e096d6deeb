"""The export stage: a model entry becomes a program, inputs and reference outputs."""

import contextlib
import dataclasses
import errno
import logging
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.export import ExportedProgram

from tunemill.accuracy import gate
from tunemill.accuracy.cases import Case, CaseSet
from tunemill.bundle.files import CARRIED_FOLDER
from tunemill.bundle.structure import Signature
from tunemill.errors import ModelError, Status, TunemillError
from tunemill.export import check_sizes, dynamic, hard_inputs, references, state, tracing
from tunemill.export.dependence import steady_outputs
from tunemill.export.exported import (
    PROGRAM_FILE,
    STATE_FILE,
    ExportInfo,
    save_cases,
    save_samples,
)
from tunemill.export.identity import IDENTITY_FILE, Identity
from tunemill.export.snapshot import Snapshot
from tunemill.models.build import build, save_state
from tunemill.models.calls import FlatModule, Tensors, signature_of, take_apart
from tunemill.models.entry import ModelEntry
from tunemill.models.sources import SOURCES
from tunemill.support.text import one_line

log = logging.getLogger(__name__)


_Mismatch = tuple[int, str, Tensors]
"""The index of a case set, the description of one of its cases, and the program's outputs there."""


@torch.no_grad()
def export(entry: ModelEntry, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    with faults_as("fail_load"):
        loaded = build(entry)
        call = loaded.example(0)
        tensors, rebuild = take_apart(call)
        (out / CARRIED_FOLDER).mkdir()
        SOURCES[entry.source].save_preprocessing(entry, loaded.module, out / CARRIED_FOLDER)
    save_state(loaded.module, out / STATE_FILE)
    Identity.of(loaded.module).write(out / CARRIED_FOLDER / IDENTITY_FILE)

    with faults_as("fail_export"):
        start = Snapshot(loaded.module)
        spare = rebuild(references.copied(tuple(tensors)))
        autograd_nodes = tracing.autograd_nodes()
        result = loaded.module(*spare.args, **spare.kwargs)
        recorded_nodes = tracing.autograd_nodes() > autograd_nodes
        signature = signature_of(loaded.module, call, result, loaded.fills)
        module = FlatModule(loaded.module, signature)
        outputs = references.copied(tuple(signature.flatten_result(result)))
        first = Case(tuple(signature.bind(call.args, call.kwargs)), outputs)
        after_one_call = state.refuse_state(module, start, [first.inputs])
        uses_autograd = recorded_nodes and _takes_gradients(module, first.inputs, after_one_call)
        repeatable = gate.compare(references.run(module, first.inputs), outputs).passed

        def draw(index: int) -> Tensors:
            example = loaded.example(index)
            try:
                return tuple(signature.bind(example.args, example.kwargs))
            except TunemillError as error:  # as when a plain number among the inputs is random
                log.warning("dropped example %d, as %s", index, error)
                return first.inputs

        if entry.dynamic:
            signature = dynamic.with_dimensions(signature, entry.dynamic, entry.seed)
            shapes, others = check_sizes.collect(
                module, signature, [first.inputs, draw(1), draw(2)]
            )
            traced = dynamic.tracing_inputs(first.inputs, signature)
        else:
            shapes, others, traced = [references.collect(module, first, draw)], [], first.inputs
        # Some state changes only on some inputs.
        examples = [case.inputs for case in shapes[0]]
        before_tracing = state.refuse_state(module, start, examples, since=after_one_call)

    program, refusal = _save_program(module, traced, signature, uses_autograd, out / PROGRAM_FILE)
    before_tracing.restore()  # tracing leaves fake tensors in what the model keeps
    del start, after_one_call, before_tracing  # they hold a copy of the weights
    if refusal:
        _require_dynamo_can_take(loaded.module, refusal, bool(entry.dynamic), uses_autograd)

    with faults_as("fail_export"):
        case_sets = [_case_set(module, program, cases, repeatable) for cases in shapes]
        mismatches = (
            list(_mismatches(program, signature, case_sets)) if program and repeatable else []
        )
        queries = tracing.mode_queries(module, first.inputs) if mismatches else []
    del program
    case_sets = [
        dataclasses.replace(
            each,
            cases=references.with_exact_outputs(module, each.cases),
            hard=hard_inputs.confirmed_in_float64(module, each.hard),
        )
        for each in case_sets
    ]
    if difference := _beyond_rounding(mismatches, signature, case_sets):
        refusal = tracing.other_path(difference, queries)
        # `is_exporting()` is false under TorchDynamo, so the import stage may still succeed.
        if entry.dynamic or any("compiling" in query for query in queries):
            raise ModelError("fail_export", refusal)
        (out / PROGRAM_FILE).unlink()

    info = ExportInfo(
        entry=entry,
        signature=signature,
        cases=0,
        refusal=refusal,
        repeatable=repeatable,
        torch_version=str(torch.__version__),
        uses_autograd=uses_autograd,
    )
    if entry.dynamic:
        save_samples(out, info, case_sets)
        save_cases(out, info, CaseSet(references.with_exact_outputs(module, others)))
    else:
        save_cases(out, info, case_sets[0])


def _require_dynamo_can_take(
    model: torch.nn.Module, refusal: str, is_dynamic: bool, uses_autograd: bool
) -> None:
    """Compiled subgraphs have static shapes, and autograd cannot see through them."""
    if is_dynamic:
        if scripted := tracing.scripted_parts(model):
            refusal = f"self.{scripted[0]} is TorchScript"
        reason = f"torch.export cannot keep the dimensions symbolic ({one_line(refusal, 300)})"
        raise ModelError("fail_export", f"{reason}; change the model, or remove `dynamic`")
    if uses_autograd:
        raise ModelError(
            "fail_export",
            f"the model takes gradients in code that cannot be traced ({one_line(refusal, 200)}); "
            "remove the branches and shapes that depend on values",
        )


def _case_set(
    module: FlatModule, program: ExportedProgram | None, cases: list[Case], repeatable: bool
) -> CaseSet:
    if not repeatable:
        return CaseSet(cases)
    pads = hard_inputs.pad_tokens(module, program)
    hard = hard_inputs.collect(module, cases[0], pads, extreme=program is not None)
    return CaseSet(cases, hard, steady_outputs(module, cases))


def _mismatches(
    program: ExportedProgram, signature: Signature, case_sets: list[CaseSet]
) -> Iterator[_Mismatch]:
    """Where the program differs from eager. Float64 may later show that it is only rounding."""
    traced = program.module()
    for shape, case_set in enumerate(case_sets):
        for which, case in case_set.described().items():
            try:
                outputs = references.run(traced, case.inputs)
            except Exception as error:  # one of its assertions, which the bundle makes too
                log.warning("the program fails %s: %r", which, error)
                continue
            if tracing.difference(outputs, case, which, signature):
                yield shape, which, outputs


def _beyond_rounding(
    mismatches: list[_Mismatch], signature: Signature, case_sets: list[CaseSet]
) -> str | None:
    for shape, which, outputs in mismatches:
        case = case_sets[shape].described().get(which)  # float64 may have ruled it out
        if case and (difference := tracing.difference(outputs, case, which, signature)):
            return difference
    return None


def _takes_gradients(module: FlatModule, inputs: Tensors, now: Snapshot) -> bool:
    """Tries inference mode, since a custom autograd function records nodes without needing them."""
    try:
        with torch.inference_mode():
            references.run(module, inputs)
    except RuntimeError:
        return True
    finally:
        now.restore()  # the model may have kept inference tensors
    return False


@contextlib.contextmanager
def faults_as(status: Status) -> Iterator[None]:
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
    module: FlatModule, inputs: Tensors, signature: Signature, uses_autograd: bool, file: Path
) -> tuple[ExportedProgram | None, str | None]:
    """The program, or why torch.export refused. The import stage then asks TorchDynamo."""
    try:
        program = tracing.export_program(module, inputs, signature, uses_autograd)
        _restore_module_paths(program)
        with file.open("wb") as stream:
            torch.export.save(program, stream)
    except OSError:
        raise
    except Exception as error:  # tracing runs the model's code, which may raise anything
        log.warning("torch.export refused the model", exc_info=True)
        file.unlink(missing_ok=True)
        return None, _reason(error)
    return program, None


def _restore_module_paths(program: ExportedProgram) -> None:
    """Reports name modules as the user knows them, without the flat wrapper around the model."""
    for node in program.graph.nodes:
        stack = node.meta.get("nn_module_stack")
        if stack:
            node.meta["nn_module_stack"] = {
                key: (path.partition(".")[2], cls) for key, (path, cls) in stack.items()
            }
