"""The arguments that a stand-in accepts although its bundle was built without them."""

import inspect
from typing import Any

from torch import nn

from tunemill.bundle.structure import Signature
from tunemill.errors import TunemillError
from tunemill.models.sources.huggingface import is_transformers_model

_PLAIN = (bool, int, float, str)


def unread_inputs(model: nn.Module) -> frozenset[str]:
    """A tokenizer may give token types to a model that has none, whose `**kwargs` drops them."""
    if not is_transformers_model(model):
        return frozenset()
    forwards = {type(part).forward for part in model.modules()}
    declared = (name for each in forwards for name in inspect.signature(each).parameters)
    return frozenset({"token_type_ids"}).difference(declared)


def is_default(value: Any, parameter: inspect.Parameter | None) -> bool:
    """Of the names that `**kwargs` takes, only None counts as left out."""
    default = parameter.default if parameter else None
    is_plain = isinstance(value, _PLAIN) and isinstance(default, _PLAIN)
    return value is default or (is_plain and value == default)


def built_without(name: str) -> TunemillError:
    return TunemillError(
        f"the bundle was built without {name}; leave it at its default, or give it in the example "
        "inputs"
    )


def take_output_options(given: dict[str, Any], config: Any, signature: Signature) -> bool:
    """Removes transformers' options from a call, and checks them against what the bundle returns.
    The config gives those that the call does not. Returns whether to make the result a tuple."""
    built_for, returns = {each.name for each in signature.parameters}, signature.returns

    def option(name: str) -> Any:
        value = given.pop(name, None)
        return getattr(config, name, None) if value is None else value

    if "use_cache" not in built_for and given.pop("use_cache", None):
        raise built_without("use_cache")
    if returns.kind != "model_output":
        return False
    present = [
        str(key) for key, x in zip(returns.keys, returns.children, strict=True) if x.children
    ]
    for part in ("attentions", "hidden_states"):
        has = any(key.endswith(part) for key in present)
        if (name := f"output_{part}") not in built_for and option(name) and not has:
            raise built_without(name)
    return "return_dict" not in built_for and option("return_dict") is False
