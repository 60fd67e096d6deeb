"""What a runner is given, and what it gives back."""

import gc
import importlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import numpy as np

from tunemill.errors import ModelError
from tunemill.export.exported import Exported
from tunemill.runtime.weights import arena
from tunemill.support.records import Value
from tunemill.targets.target import Target


class RunnerSpec(Value):
    """One runner's part in one benchmark."""

    runner: str
    export: Path
    whole_export: Path | None = None
    """If `export` is one sample of a dynamic model: the model's export, with its other sizes."""
    bundle: Path | None
    target: Target
    scratch: Path
    """Shared by the benchmark's runners, and deleted afterwards."""

    @classmethod
    def in_folder(cls, folder: Path, target: Target) -> Self:
        """For a command that exports and compiles a model itself, into a temporary folder."""
        export, bundle = folder / "export", folder / "bundle"
        return cls(runner="tvm", export=export, bundle=bundle, target=target, scratch=folder)

    def changed(self, **fields: Any) -> Self:
        return self.model_copy(update=fields)

    @property
    def on_gpu(self) -> bool:
        return self.target.tvm["kind"] == "cuda"

    @property
    def exported(self) -> Exported:
        return Exported(self.export)

    @property
    def inputs(self) -> tuple[np.ndarray, ...]:
        """The inputs to time."""
        return self.exported.arrays()[0].inputs

    @property
    def bundle_folder(self) -> Path:
        assert self.bundle is not None, f"{self.runner} runs no bundle"
        return self.bundle


class Engine(ABC):
    """A model that is ready to be called in one runtime, at one setting."""

    @abstractmethod
    def bind(self, inputs: Sequence[np.ndarray]) -> Callable[[], Any]:
        """The call to time, which returns when the outputs are complete.

        The flat arrays are converted here, so that no runtime pays for our choice of type.
        """

    def run(self, inputs: Sequence[np.ndarray]) -> Sequence[Any]:
        """The outputs, as flat arrays or tensors in host memory."""
        return self.bind(inputs)()

    def time(self, call: Callable[[], Any], count: int) -> list[float]:
        """The milliseconds that each of `count` calls took."""
        clock = time.perf_counter_ns
        times = []
        gc.disable()
        try:
            for _ in range(count):
                started = clock()
                call()
                times.append((clock() - started) / 1e6)
        finally:
            gc.enable()
        return times


def private_copies(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """A model may change its inputs in place. The copies are aligned, as PyTorch's would be."""
    copies = [arena(array.nbytes).view(array.dtype).reshape(array.shape) for array in inputs]
    for copy, array in zip(copies, inputs, strict=True):
        copy[...] = array
    return copies


Settings = dict[str, Callable[[], Engine]]
"""A runtime's configurations that are worth trying, by name. The fastest right one is timed."""


def require(module: str, package: str) -> ModuleType:
    """Import a peer's library, or skip the peer."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModelError(
            "skipped", f"{error.name} is not installed; run `pip install {package}`"
        ) from None
