"""A bundle, called as its users call it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tunemill
from tunemill.benchmark.precision import reduced_precision
from tunemill.benchmark.runners.base import RunnerSpec, SavedEngine, Settings, private_copies
from tunemill.bundle.manifest import MANIFEST_FILE, BundleManifest
from tunemill.errors import ModelError
from tunemill.export.exported import Exported
from tunemill.support.quick_import import import_tvm_without_torch


class BundleEngine(SavedEngine):
    def __init__(self, spec: RunnerSpec) -> None:
        Exported(spec.whole_export or spec.export).define_operators()
        self._spec, self.precision = spec, reduced_precision(spec.bundle_folder)
        super().__init__(spec.bundle_folder.rglob("*"))

    def _load(self) -> Any:
        return tunemill.load(self._spec.bundle_folder, threads=self._spec.target.threads)

    def bind(self, inputs: Sequence[Any]) -> Callable[[], Any]:
        args, kwargs = self.model.manifest.program.signature.arguments(private_copies(inputs))
        return functools.partial(self.model, *args, **kwargs)

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return self.model.run(private_copies(inputs))


def settings(spec: RunnerSpec) -> Settings:
    # On a GPU, TVM relies on torch to load the CUDA runtime that pip installed.
    if not (spec.on_gpu or BundleManifest.read(spec.bundle_folder / MANIFEST_FILE).fallback_ops):
        import_tvm_without_torch()
    import tvm

    import tunemill.runtime.model  # noqa: F401, or it would count as the bundle's memory

    if spec.on_gpu and not tvm.cuda().exist:
        raise ModelError("skipped", "TVM finds no CUDA device on this machine")
    return {"bundle": lambda: BundleEngine(spec)}
