"""Pickles a PyTorch model for a process that does not have the user's files."""

import copyreg
import io
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import cloudpickle
import torch

from tunemill.export.snapshot import is_users_file


class Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """TorchScript and modules with parametrizations, such as `weight_norm`, refuse pickle."""
        if isinstance(value, torch.nn.Module) and torch.nn.utils.parametrize.is_parametrized(value):
            return copyreg.__newobj__, (type(value),), torch.nn.Module.__getstate__(value)  # type: ignore[attr-defined]
        if not isinstance(value, torch.jit.ScriptModule | torch.jit.ScriptFunction):
            return super().reducer_override(value)
        archive = io.BytesIO()
        torch.jit.save(value, archive)
        archive.seek(0)
        return torch.jit.load, (archive,)


@contextmanager
def users_code_by_value() -> Iterator[None]:
    """Code that is not installed, such as the user's own file, goes into the pickle itself."""
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if _is_users_module(name, module):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _is_users_module(name: str, module: Any) -> bool:
    attributes = getattr(module, "__dict__", {})
    file = str(attributes.get("__file__"))
    is_source = attributes.get("__name__") == name and file.endswith(".py")
    return is_source and name.partition(".")[0] != "torch" and is_users_file(file)
