"""Runs a model under TorchDynamo, as its bundle will, and notes what runs where."""

import inspect
import io
import pickle
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.autograd import profiler
from torch.fx import GraphModule

from tunemill.bundle.manifest import MODEL_FILE
from tunemill.bundle.structure import Signature
from tunemill.errors import ModelError
from tunemill.export.pickling import Pickler, users_code_by_value
from tunemill.runtime.dynamo import SplitModel
from tunemill.support.records import write_atomically
from tunemill.support.text import one_line

_SUBGRAPH = "tunemill subgraph"
_OPERATOR = re.compile(r"\w+::\w+")


@dataclass(frozen=True)
class SubgraphCall:
    graph: GraphModule
    args: Sequence[Any]
    weights: Collection[int]
    """The positions of the arguments that are the same on every call."""
    module: str = ""
    """The path of the module whose `forward` made the call."""


class Recording:
    """Writes the pickled model into `folder`, and runs that copy on the examples."""

    def __init__(
        self,
        model: torch.nn.Module,
        signature: Signature,
        examples: Sequence[Sequence[torch.Tensor]],
        folder: Path,
    ) -> None:
        write_atomically(folder / MODEL_FILE, _pickled(model))
        self.calls: dict[str, SubgraphCall] = {}
        """The first call of each subgraph, by key."""
        try:
            self._split = SplitModel(folder, signature, self._record)
            versions = {id(weight): weight._version for weight in self._split.weights}
            for inputs in examples:
                self._split([tensor.clone() for tensor in inputs])
            self.outside = self._outside_subgraphs([tensor.clone() for tensor in examples[0]])
            """The operators of one call that are in no subgraph."""
        except Exception as error:  # The model's own code runs here, and may raise anything.
            reason = f"neither torch.export nor TorchDynamo takes the model: {one_line(str(error))}"
            raise ModelError("fail_import", reason) from error
        for key, call in self.calls.items():
            steady = [
                i for i in call.weights if call.args[i]._version == versions[id(call.args[i])]
            ]
            self.calls[key] = replace(call, weights=steady)

    def answer(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The model's outputs under TorchDynamo. Subgraphs that are new here are not recorded."""
        recorded = dict(self.calls)
        try:
            return self._split([tensor.clone() for tensor in inputs])
        finally:
            self.calls = recorded

    def _record(self, graph: GraphModule, key: str, args: Sequence[Any]) -> Any:
        with profiler.record_function(_SUBGRAPH):
            if key not in self.calls:
                weights = [i for i, arg in enumerate(args) if id(arg) in self._split.weight_names]
                kept = [arg if i in weights else _snapshot(arg) for i, arg in enumerate(args)]
                self.calls[key] = SubgraphCall(graph, kept, weights, self._calling_module())
            return graph(*args)

    def _calling_module(self) -> str:
        paths = {id(module): path for path, module in self._split.model.named_modules()}
        frame = inspect.currentframe()
        while frame is not None and id(frame.f_locals.get("self")) not in paths:
            frame = frame.f_back
        return paths[id(frame.f_locals["self"])] if frame else ""

    def _outside_subgraphs(self, inputs: Sequence[torch.Tensor]) -> list[str]:
        """Found with the profiler, since TorchDynamo does not run under a dispatch mode."""
        with profiler.profile(use_kineto=False) as profile:
            self._split(inputs)

        def is_outermost(event: Any) -> bool:
            while (event := event.cpu_parent) is not None:
                if event.name == _SUBGRAPH or _OPERATOR.fullmatch(event.name):
                    return False
            return True

        events = (event for event in profile.function_events if _OPERATOR.fullmatch(event.name))
        return [event.name.replace("::", ".") for event in events if is_outermost(event)]


def _snapshot(arg: Any) -> Any:
    return arg.detach().clone() if isinstance(arg, torch.Tensor) else arg


def _pickled(model: torch.nn.Module) -> bytes:
    with users_code_by_value():
        try:
            stream = io.BytesIO()
            Pickler(stream).dump(model)
            return stream.getvalue()
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
            reason = (
                "torch.export refuses the model, and it cannot be pickled for TorchDynamo: "
                f"{one_line(str(error))}"
            )
            raise ModelError("fail_import", reason) from error
