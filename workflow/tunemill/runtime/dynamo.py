"""Models that torch.export refuses: their Python code runs, and calls compiled subgraphs."""

import hashlib
import pickle
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from tunemill.bundle.manifest import MODEL_FILE
from tunemill.bundle.program import Program, Subgraph
from tunemill.bundle.structure import Signature
from tunemill.errors import TunemillError
from tunemill.runtime import padded_encoder
from tunemill.runtime.tensors import FlatFunction, to_numpy, to_torch
from tunemill.support.text import one_line

Dispatch = Callable[[GraphModule, str, Sequence[Any]], Any]
"""Runs one of TorchDynamo's graphs, given its key and its arguments."""

_VARIANTS_PER_FUNCTION = 256
"""TorchDynamo stops tracing a function at 8, and one layer's code often sees more shapes."""


class SplitModel:
    """The model under TorchDynamo. Import and run time share this, so their keys agree."""

    def __init__(self, folder: Path, signature: Signature, dispatch: Dispatch) -> None:
        try:
            model = pickle.loads((folder / MODEL_FILE).read_bytes())
        except (ImportError, AttributeError) as error:
            raise TunemillError(
                f"the model's code in {folder} cannot be loaded: {one_line(str(error))}; "
                "install the packages, at the versions, that it was exported with"
            ) from None
        state = [*model.named_parameters(), *model.named_buffers()]
        self.model = model
        self.weight_names = {id(tensor): name for name, tensor in state}
        self.weights = [tensor for _, tensor in state]
        self._signature = signature
        self._dispatch = dispatch
        padded_encoder.use_in_dynamo()
        self._compiled = torch.compile(model, backend=self._backend, dynamic=False)

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        args, kwargs = self._signature.arguments(inputs)
        with torch.no_grad(), torch._dynamo.config.patch(recompile_limit=_VARIANTS_PER_FUNCTION):
            return self._signature.flatten_result(self._compiled(*args, **kwargs))

    def _backend(self, module: GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        parts = (part.code for part in module.modules() if isinstance(part, GraphModule))
        code = hashlib.sha256("".join(parts).encode()).hexdigest()

        def call(*args: Any) -> Any:
            # One graph serves every layer of a kind, so the weights are part of the key.
            described = [self.weight_names.get(id(arg)) or describe_argument(arg) for arg in args]
            key = hashlib.sha256(repr((code, described)).encode()).hexdigest()[:32]
            return self._dispatch(module, key, args)

        return call


def describe_argument(arg: Any) -> Any:
    """All that a compiled subgraph assumes of an argument that is not a weight."""
    return (tuple(arg.shape), arg.dtype) if isinstance(arg, torch.Tensor) else arg


def share_memory(args: Sequence[Any]) -> bool:
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.numel()]
    return len({tensor.untyped_storage().data_ptr() for tensor in tensors}) < len(tensors)


def run_subgraph(
    subgraph: Subgraph, run: FlatFunction, module: GraphModule, args: Sequence[Any]
) -> Any:
    if subgraph.updates and share_memory(args):
        # The compiled graph would not see its own write through the other argument.
        return module(*args)
    outputs = iter(run([args[position] for position in subgraph.inputs], True))
    updated = {position: next(outputs) for position in subgraph.updates}
    for position, value in updated.items():
        args[position].detach().copy_(value)
    # An in-place operator returns its operand itself, which later code may write to again.
    operands = {id(value): args[position] for position, value in updated.items()}
    tensors = (operands.get(id(output), output) for output in outputs)
    return tuple(next(tensors) if result == "tensor" else result for result in subgraph.results)


class DynamoModel:
    def __init__(self, bundle: Path, program: Program, graphs: Sequence[FlatFunction]) -> None:
        pairs = zip(program.subgraphs, graphs, strict=True)
        self._subgraphs = {subgraph.key: (subgraph, graph) for subgraph, graph in pairs}
        self._untraceable = set(program.untraceable)
        self._model = SplitModel(bundle, program.signature, self._dispatch)

    def run(self, inputs: Sequence[Any], as_torch: bool) -> list[Any]:
        # The model's code may write to its inputs, or return a tensor that it keeps and reuses.
        tensors = [(value if as_torch else to_torch(value)).clone() for value in inputs]
        outputs = [output.clone() for output in self._model(tensors)]
        return outputs if as_torch else [to_numpy(output) for output in outputs]

    def _dispatch(self, module: GraphModule, key: str, args: Sequence[Any]) -> Any:
        if key in self._subgraphs:
            return run_subgraph(*self._subgraphs[key], module, args)
        if key not in self._untraceable:
            warnings.warn(
                "this input takes the model down a path, or gives it a shape, that no example "
                "input did; that part runs in PyTorch",
                stacklevel=1,
            )
        return module(*args)
