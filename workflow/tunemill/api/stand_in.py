"""An `nn.Module` that stands in for another, and leaves its calls to a bundle."""

import copy
import inspect
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import tunemill
from tunemill.api.arguments import built_without, is_default, take_output_options, unread_inputs
from tunemill.api.results import rows_of
from tunemill.errors import TunemillError
from tunemill.export.identity import IDENTITY_FILE, Identity
from tunemill.models.sources.huggingface import is_transformers_model
from tunemill.models.sources.sentence_embedding import SentenceEmbedding
from tunemill.runtime.model import Model
from tunemill.runtime.without_gradient import run_without_gradient

_MODULES_OWN = frozenset([*vars(nn.Module()), "_compiled_call_impl", "forward"])
"""Hooks, and all else that would run the original's code."""


def wrap(
    bundle: str | Path | Model,
    model: nn.Module,
    *,
    fallback: bool = False,
    threads: int | None = None,
) -> nn.Module:
    """A module that libraries take for `model`, whose calls the bundle answers.

    It holds none of the model's weights. A call that the bundle was not built for raises a
    `TunemillError`; with `fallback`, the model is kept and takes such calls.
    """
    model = unwrapped(model)
    if isinstance(bundle, Model):
        loaded = bundle
    else:
        loaded = tunemill.load(Path(bundle).expanduser(), threads)
    bundle, compiled = loaded.bundle, compiled_part(model)
    record = bundle / IDENTITY_FILE
    identity = Identity.read(record) if record.exists() else None
    if identity and identity.class_name == SentenceEmbedding.__name__:
        raise TunemillError(
            f"the bundle {bundle} includes the pooling, so it stands in for no transformer; "
            "call it through tunemill.load, or make one without `embedding`"
        )
    if identity and (difference := identity.difference(compiled)):
        raise TunemillError(
            f"the bundle {bundle} {difference}; wrap the model that it was made from, or make one "
            "from this model with tunemill.optimize (a config's default is `weights: random`)"
        )
    return stand_in_for(model, loaded, fallback)


def unwrapped(model: Any) -> nn.Module:
    """The module inside what `torch.compile` and the data-parallel wrappers return."""
    if isinstance(model, StandIn):
        raise TunemillError("the model is a stand-in already; give the original")
    if not isinstance(model, nn.Module):
        inner = ", such as its `.model`" * isinstance(getattr(model, "model", None), nn.Module)
        raise TunemillError(f"the model is a {type(model).__name__}; give an nn.Module{inner}")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    return unwrapped(model._orig_mod) if "_orig_mod" in model._modules else model


def compiled_part(model: nn.Module) -> nn.Module:
    """A sentence-transformers model needs its own modules around the transformer."""
    packages = {cls.__module__.partition(".")[0] for cls in type(model).__mro__}
    inner = getattr(model, "transformers_model", None)
    return unwrapped(inner) if "sentence_transformers" in packages and inner is not None else model


def stand_in_for(model: nn.Module, loaded: Model, fallback: bool) -> nn.Module:
    compiled = compiled_part(model)
    attributes = {
        name: value
        for name, value in vars(compiled).items()
        if name not in _MODULES_OWN and not _holds_weights(value)
    }
    dtypes = (each.dtype for each in compiled.parameters() if each.is_floating_point())
    typical = {"device": torch.device("cpu"), "dtype": next(dtypes, torch.float32)}
    shared = {"bundle": loaded.bundle, "results": rows_of(loaded.bundle)}
    is_generated = isinstance(compiled, torch.jit.ScriptModule | torch.fx.GraphModule)
    stand_in = _assemble(
        nn.Module if is_generated else type(compiled),
        inspect.signature(compiled.forward),
        typical["dtype"],
        {name: value for name, value in typical.items() if not hasattr(type(compiled), name)}
        | ({} if is_generated else attributes)
        | shared
        | {
            "_loaded": loaded,
            "_fallback": _for_inference(compiled) if fallback else None,
            "_unread": unread_inputs(compiled),
            "_left_out": frozenset(dir(compiled)),
            "bundle_calls": 0,
            "fallback_calls": 0,
        },
    )
    if compiled is model:
        return stand_in
    whole = copy.deepcopy(model, {id(compiled): stand_in}).eval()
    vars(whole).update(shared)
    return whole


class StandIn(nn.Module):
    """`_assemble` derives a class from this and the original's, so `isinstance` holds for both."""

    bundle: Path
    bundle_calls: int
    fallback_calls: int
    _loaded: Model
    _fallback: nn.Module | None

    __call__ = nn.Module.__call__  # the bundle holds what an original's own `__call__` did

    def _answer(self, declared: inspect.Signature, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            result = self._from_bundle(declared, args, kwargs)
        except TunemillError as error:
            declared.bind(*args, **kwargs)  # a call that the original would refuse too
            if self._fallback is None:
                raise TunemillError(
                    f"{error}. To leave such calls to PyTorch, make the stand-in with fallback=True"
                ) from None
            self.fallback_calls += 1
            return self._fallback(*args, **kwargs)
        self.bundle_calls += 1
        return result

    def _from_bundle(self, declared: inspect.Signature, args: Any, kwargs: dict[str, Any]) -> Any:
        signature = self._loaded.signature
        built_for = {each.name for each in signature.parameters}
        names = [x.name for x in declared.parameters.values() if x.kind < x.VAR_POSITIONAL]
        if twice := kwargs.keys() & names[: len(args)]:
            raise TypeError(f"forward() got multiple values for argument {twice.pop()!r}")
        # The bundle numbers what `forward` takes as `*args`.
        names += [f"input{index}" for index in range(len(names), len(args))]
        given, as_tuple = dict(zip(names, args, strict=False)) | kwargs, False
        if is_transformers_model(self):
            for name in self._unread - built_for:
                given.pop(name, None)
            as_tuple = take_output_options(given, self.config, signature)
        for name in given.keys() - built_for:
            if not is_default(given.pop(name), declared.parameters.get(name)):
                raise built_without(name)
        inputs = signature.bind((), given)
        result = signature.result(run_without_gradient(self._loaded.run, inputs))
        return result.to_tuple() if as_tuple else result

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Module | nn.Parameter):
            self._refuse_change()
        super().__setattr__(name, value)

    def _refuse_change(self, *_: Any, **__: Any) -> None:
        raise TunemillError(
            "a stand-in's layers and weights are in its bundle, and cannot change; change the "
            "original, and optimize it again"
        )

    add_module = register_parameter = _load_from_state_dict = _refuse_change

    def __getattr__(self, name: str) -> Any:
        try:
            return nn.Module.__getattr__(self, name)
        except AttributeError:
            if name not in vars(self).get("_left_out", ()):
                raise
        if self._fallback is not None:
            return getattr(self._fallback, name)
        raise AttributeError(
            f"a stand-in keeps no weights, and so has no {name!r}; read it from the original, or "
            "make the stand-in with fallback=True"
        )

    def train(self, mode: bool = True) -> "StandIn":
        """It stays in evaluation mode, as a frozen part of a larger model would."""
        return self

    def _apply(self, convert: Callable[[torch.Tensor], torch.Tensor], *_: Any, **__: Any) -> Any:
        """`to`, `half` and `cuda` end here."""
        own = self.no_weights
        if (wanted := convert(own.detach())).dtype != own.dtype or wanted.device != own.device:
            raise TunemillError(
                f"a stand-in cannot move to {wanted.dtype} on {wanted.device}; it takes "
                f"{own.dtype} on the CPU. For a lower type, optimize the original with `precision`"
            )
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        raise TunemillError(
            f"a stand-in has no weights to save; keep its bundle, {self.bundle}, for tunemill.wrap"
        )

    def __bool__(self) -> bool:
        """Else that of a `Sequential` would be false, as it has no layers."""
        return True

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._loaded!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        attributes = {name: x for name, x in vars(self).items() if name not in _MODULES_OWN}
        original = type(self).__bases__[1]
        declared = inspect.signature(self.forward)
        return _assemble, (original, declared, self.no_weights.dtype, attributes)


def _assemble(
    original: type, declared: inspect.Signature, dtype: torch.dtype, attributes: dict[str, Any]
) -> StandIn:
    def forward(self: StandIn, *args: Any, **kwargs: Any) -> Any:
        return self._answer(declared, args, kwargs)

    # Libraries read the signature to choose what they pass.
    parameters = [each.replace(annotation=each.empty) for each in declared.parameters.values()]
    receiver = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    forward.__signature__ = inspect.Signature([receiver, *parameters])  # type: ignore[attr-defined]
    members = {"forward": forward, "__module__": original.__module__}
    stand_in: Any = object.__new__(type(original.__name__, (StandIn, original), members))
    vars(stand_in).update(vars(nn.Module().eval()) | attributes)
    # Libraries take a module's device and type from its first parameter.
    empty = nn.Parameter(torch.empty(0, dtype=dtype), requires_grad=False)
    stand_in._parameters["no_weights"] = empty
    return stand_in


def _holds_weights(value: Any) -> bool:
    owners = (getattr(leaf, "__self__", leaf) for leaf in tree_leaves(value))
    return any(isinstance(each, nn.Module | nn.Parameter) for each in owners)


def _for_inference(model: nn.Module) -> nn.Module:
    """A copy in evaluation mode, which shares the model's weights."""
    tensors = itertools.chain(model.parameters(), model.buffers())
    return copy.deepcopy(model, {id(tensor): tensor for tensor in tensors}).eval()
