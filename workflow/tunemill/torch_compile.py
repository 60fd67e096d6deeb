"""`torch.compile(model, backend="tunemill", options={"results": DIR})`, for inference.

A subgraph is compiled when it is called, for the shapes and the weights that it is called with.
"""

import itertools
import logging
import tempfile
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, get_args

import torch
from pydantic import ValidationError
from torch.fx import GraphModule

from tunemill.accuracy import gate
from tunemill.backends.spaces import design_space
from tunemill.bundle.kernels import KERNELS_FILE, KernelList
from tunemill.bundle.manifest import MANIFEST_FILE, BundleManifest
from tunemill.bundle.nesting import Tree
from tunemill.bundle.program import PROGRAM_FILE, Program, Subgraph
from tunemill.bundle.structure import Signature
from tunemill.calibrate.stage import why_only_float32
from tunemill.calibrate.subgraphs import SubgraphCalibrator, signature_of
from tunemill.compile.stage import extract_and_compile
from tunemill.config.base import suggest
from tunemill.config.quality import Precision, QualityConfig
from tunemill.config.target import HOST, TargetConfig
from tunemill.database.database import Database
from tunemill.database.store import is_database
from tunemill.errors import TunemillError
from tunemill.examples.store import Example
from tunemill.extract.calibration import Calibration
from tunemill.importer.dynamo import Untraceable, import_subgraph
from tunemill.importer.recording import SubgraphCall
from tunemill.kernels.tasks import Task, TaskList
from tunemill.paths import Layout
from tunemill.runtime import padded_encoder
from tunemill.runtime.dynamo import describe_argument, run_subgraph
from tunemill.runtime.graph import LoadedGraph
from tunemill.runtime.program import Steps
from tunemill.runtime.tensors import to_numpy
from tunemill.runtime.without_gradient import run_without_gradient
from tunemill.support.text import one_line
from tunemill.targets.instructions import check_runs_here
from tunemill.targets.resolve import resolve_target
from tunemill.targets.target import Space, Target

log = logging.getLogger(__name__)

_OPTIONS = ("results", "target", "space", "precision", "quality")
_NO_SIGNATURE = Signature(parameters=(), returns=Tree(kind="tuple"), inputs=(), outputs=())
_SAMPLES_PER_AXIS = 3
_CHECKED_CALLS = (2, 4, 8, 16, 32)
"""Below float32 these are run in PyTorch too, since the first call may be unlike the others."""
_compiling = threading.Lock()

padded_encoder.use_in_dynamo()


def compile_subgraph(
    module: GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """The entry point that TorchDynamo calls."""
    options = options or {}
    for key in options.keys() - set(_OPTIONS):
        hint = suggest(key, _OPTIONS, otherwise=f"use {', '.join(_OPTIONS)}")
        raise TunemillError(f"the tunemill backend has no option {key!r}; {hint}")
    space = options.get("space", "auto")
    if space not in get_args(Space):
        raise TunemillError(f"the option space is {space!r}; use auto or stock")
    layout = Layout(Path(options.get("results", "results")).expanduser().absolute())
    database = _find_database(layout, options.get("target"))
    calibrator = _calibrator(options, layout.calibrations(database.name))
    return _CompiledSubgraph(module, _SubgraphCompiler(database, space, calibrator))


def _calibrator(options: Mapping[str, Any], folder: Path) -> SubgraphCalibrator | None:
    precision, given = options.get("precision", "float32"), options.get("quality")
    if precision not in get_args(Precision):
        raise TunemillError(f"the option precision is {precision!r}; use float32, bfloat16 or int8")
    try:
        quality = None if given is None else QualityConfig.model_validate(given)
    except ValidationError as error:
        fault = one_line(error.errors()[0]["msg"].removeprefix("Value error, "))
        raise TunemillError(f"the option quality: {fault}; give it as {{'keep': 0.99}}") from None
    if quality and quality.metric != "cosine":
        raise TunemillError(
            "the tunemill backend sees subgraphs and not the model, so its only metric is cosine; "
            "calibrate with `tunemill run`, and name that folder with the option `results`"
        )
    return None if precision == "float32" else SubgraphCalibrator(precision, quality, folder)


def _find_database(layout: Layout, target: str | None) -> Path:
    """A run for one target also leaves folders for the others, with no database in them."""
    folder = layout.database(target or HOST)
    names = sorted(each.name for each in folder.parent.glob("[!.]*") if is_database(each))
    if folder.name in names or not names:
        return folder
    if target is None and len(names) == 1:
        return layout.database(names[0])
    raise TunemillError(
        f"{folder.parent} has databases for {', '.join(names)}; name one with the option `target`"
    )


@dataclass(frozen=True)
class _Compiled:
    subgraph: Subgraph
    graph: LoadedGraph
    is_reduced: bool
    """Whether some layer is below float32."""
    examples: tuple[Example, ...]
    """The calls that it was calibrated on. Empty if the results folder had its calibration."""


@dataclass(frozen=True)
class _SubgraphCompiler:
    database: Path
    space: Space
    calibrator: SubgraphCalibrator | None

    @cached_property
    def target(self) -> Target:
        """Records count only for the target that they were measured for."""
        target = Database(self.database).contents.target or resolve_target(TargetConfig())
        check_runs_here(target)
        return target

    def compile(self, call: SubgraphCall, earlier: tuple[Example, ...]) -> _Compiled:
        """`earlier` are other calls to calibrate on."""
        with tempfile.TemporaryDirectory() as folder:
            imported, bundle = Path(folder, "imported"), Path(folder, "bundle")
            subgraph = import_subgraph(call, imported)
            Program(signature=_NO_SIGNATURE, graph=subgraph.graph).write(imported / PROGRAM_FILE)
            calibration, examples = self._calibrate(call, subgraph, imported, earlier)
            bundle.mkdir()
            tasks = extract_and_compile(
                imported,
                self.target,
                self.database,
                self.space,
                bundle,
                calibration=calibration,
                only_steps=True,
            )
            self._warn_of_untuned(tasks, bundle)
            graph = Steps(bundle, BundleManifest.read(bundle / MANIFEST_FILE), None).graph(
                subgraph.graph
            )
        for fallback in subgraph.graph.fallbacks:
            log.warning("%s stays in PyTorch: %s", fallback.operator, fallback.reason)
        layers = calibration.layers.values() if calibration else ()
        return _Compiled(subgraph, graph, any(each.type != "float32" for each in layers), examples)

    def _calibrate(
        self, call: SubgraphCall, subgraph: Subgraph, imported: Path, earlier: tuple[Example, ...]
    ) -> tuple[Calibration | None, tuple[Example, ...]]:
        if self.calibrator is None:
            return None, ()
        if reason := why_only_float32(self.target, self.space):
            warnings.warn(f"every layer stays in float32: {reason}", stacklevel=1)
            return None, ()
        calls = (*earlier, _example(call.graph, subgraph, call.args))
        signature = _signature(call.graph, subgraph, calls[0])
        Program(signature=signature, graph=subgraph.graph).write(imported / PROGRAM_FILE)
        with torch.random.fork_rng(devices=[]):
            calibration, is_from_calls = self.calibrator.calibrate(imported, self.target, calls)
        return calibration, calls if is_from_calls else ()

    def _warn_of_untuned(self, extracted: TaskList, bundle: Path) -> None:
        kernels = KernelList.read(bundle / KERNELS_FILE).kernels
        untuned = {kernel.task for kernel in kernels if not kernel.tuned}
        tasks = (use.task for use in extracted.tasks)
        names = [task.name for task in tasks if task.id in untuned and self._is_tunable(task)]
        if names:
            warnings.warn(
                f"{self.database} has no tuning record for {len(names)} of this subgraph's "
                f"kernels, such as {names[0]}, so they use default schedules; tune this model at "
                "these shapes with `tunemill run`",
                stacklevel=1,
            )

    def _is_tunable(self, task: Task) -> bool:
        if not task.has_design_space or len(task.variants) > 1:
            return True
        knobs = design_space(task, task.variants[0], self.target).knobs
        return any(len(values) > 1 for values in knobs.values())


@torch.no_grad()
def _example(module: GraphModule, subgraph: Subgraph, args: Sequence[Any]) -> Example:
    """A call as the compiled graph takes it, with PyTorch's answers. It leaves `args` alone."""
    inputs = tuple(to_numpy(args[position]).copy() for position in subgraph.inputs)
    copies = [x.clone() if i in subgraph.updates else x for i, x in enumerate(args)]
    with torch.random.fork_rng(devices=[]):
        results = [each for each in module(*copies) if isinstance(each, torch.Tensor)]
    outputs = [*(copies[position] for position in subgraph.updates), *results]
    return Example(inputs, tuple(to_numpy(output).copy() for output in outputs))


def _signature(module: GraphModule, subgraph: Subgraph, example: Example) -> Signature:
    arguments = module.graph.find_nodes(op="placeholder")
    return signature_of(example, [arguments[position].name for position in subgraph.inputs])


class _WeightVersion:
    """Tells whether a weight has changed since it was built into a kernel.

    Writes through `.data` leave PyTorch's version counter alone, so some elements are read too.
    """

    def __init__(self, weight: torch.Tensor) -> None:
        steps = (slice(None, None, max(1, size // _SAMPLES_PER_AXIS)) for size in weight.shape)
        index: tuple[Any, ...] = (*steps, ...)
        self._samples = to_numpy(weight)[index]
        self._state = self._read(weight)

    def matches(self, weight: torch.Tensor) -> bool:
        return self._read(weight) == self._state

    def _read(self, weight: torch.Tensor) -> tuple[int, int, bytes]:
        version = 0 if weight.is_inference() else weight._version
        return weight.data_ptr(), version, self._samples.tobytes()


@dataclass(frozen=True)
class _Specialization:
    run: Callable[[Sequence[Any]], Sequence[Any]]
    versions: dict[int, _WeightVersion]
    """By position, for the arguments that were compiled in as constants."""
    reduced: _Compiled | None = None
    """Set if it computes below float32."""
    calls: Iterator[int] = field(default_factory=lambda: itertools.count(2))
    """The number of its next call."""


class _CompiledSubgraph:
    def __init__(self, module: GraphModule, compiler: _SubgraphCompiler) -> None:
        self._module = module
        self._compiler = compiler
        self._specializations: dict[tuple[Any, ...], _Specialization] = {}
        self._state: set[int] = set()
        """Buffers that have been seen to change. They are passed in from then on."""

    def __call__(self, *args: Any) -> Sequence[Any]:
        key = tuple([id(arg) if _is_weight(arg) else describe_argument(arg) for arg in args])
        known = self._specializations.get(key)
        versions = known.versions if known else {}
        changed = [i for i, seen in versions.items() if not seen.matches(args[i])]
        if known is None or changed:
            self._state.update(i for i in changed if not isinstance(args[i], torch.nn.Parameter))
            with _compiling:
                known = self._specializations[key] = self._specialize(args)
            for weight in filter(_is_weight, args):
                weakref.finalize(weight, self._specializations.pop, key, None)
        elif known.reduced and next(known.calls) in _CHECKED_CALLS:
            with _compiling:
                known = self._specializations[key] = self._checked(known, args)
        return run_without_gradient(known.run, args)

    def _specialize(
        self, args: Sequence[Any], earlier: tuple[Example, ...] = ()
    ) -> _Specialization:
        if any(isinstance(arg, torch.Tensor) and not arg.is_cpu for arg in args):
            raise TunemillError("the tunemill backend takes CPU tensors; move the model to the CPU")
        weights = [i for i, arg in enumerate(args) if _is_weight(arg) and i not in self._state]
        try:
            with torch.no_grad():
                compiled = self._compiler.compile(
                    SubgraphCall(self._module, args, weights), earlier
                )
        except Untraceable as error:
            return self._in_pytorch(str(error))
        subgraph = compiled.subgraph
        run = partial(run_subgraph, subgraph, compiled.graph.run, self._module)
        if compiled.is_reduced:
            fault = self._miss(compiled, args)
        else:
            fault = self._disagreement(run, args, subgraph.updates)
        if fault:
            return self._in_pytorch(f"once compiled, its {fault}")
        versions = {i: _WeightVersion(args[i]) for i in weights if i not in subgraph.inputs}
        return _Specialization(run, versions, compiled if compiled.is_reduced else None)

    def _checked(self, known: _Specialization, args: Sequence[Any]) -> _Specialization:
        assert known.reduced is not None
        if not (fault := self._miss(known.reduced, args)):
            return known
        warnings.warn(f"a subgraph is calibrated again, as its {fault}", stacklevel=1)
        return replace(self._specialize(args, known.reduced.examples), calls=known.calls)

    def _miss(self, compiled: _Compiled, args: Sequence[Any]) -> str | None:
        """A calibration on the user's data is better than one on a few calls, so it only warns."""
        calibrator = self._compiler.calibrator
        assert calibrator is not None
        example = _example(self._module, compiled.subgraph, args)
        signature = _signature(self._module, compiled.subgraph, example)
        with torch.random.fork_rng(devices=[]):
            fault = calibrator.miss(lambda x: compiled.graph.run(x, False), signature, example)
        if fault and not compiled.examples:
            warnings.warn(
                f"on this call a subgraph's {fault}; if the call is a usual one, calibrate on "
                "`data` that is like it",
                stacklevel=1,
            )
        return fault if compiled.examples else None

    def _in_pytorch(self, reason: str) -> _Specialization:
        warnings.warn(f"a whole subgraph stays in PyTorch: {reason}", stacklevel=1)
        return _Specialization(lambda values: self._module(*values), {})

    @torch.no_grad()
    def _disagreement(
        self, run: Callable[..., Any], args: Sequence[Any], written: Sequence[int]
    ) -> str | None:
        """The accuracy gate's rule, on the first call. Both runs draw the same random numbers."""

        def answers(function: Callable[..., Any]) -> list[torch.Tensor]:
            with torch.random.fork_rng(devices=[]):
                results = function([x.clone() if i in written else x for i, x in enumerate(args)])
            return [result for result in results if isinstance(result, torch.Tensor)]

        return gate.compare(answers(run), answers(lambda values: self._module(*values))).reason


def _is_weight(arg: Any) -> bool:
    """TorchDynamo passes a module's parameters and buffers as arguments, and marks the buffers."""
    return isinstance(arg, torch.nn.Parameter) or hasattr(arg, "_dynamo_static_input_type")
