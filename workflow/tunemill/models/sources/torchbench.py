"""`torchbench:NAME`: a model of a pytorch/benchmark checkout, through its own API."""

import contextlib
import importlib.util
import logging
import sys
from pathlib import Path

from tunemill.config.model import ModelSpec
from tunemill.errors import TunemillError
from tunemill.models.entry import PRETRAINED, ModelEntry
from tunemill.models.sources.base import Folders, Listing, LoadedModel, Suite, unknown_model
from tunemill.models.sources.huggingface import disable_caches
from tunemill.models.sources.torchvision import builds_as_published

MODELS = Path("torchbenchmark", "models")
WEIGHT_LOADERS = {
    "torchvision": "models.WeightsEnum.verify",
    "timm": "models._builder.load_pretrained",
}
"""With these returning None, torchvision 0.29 and timm 1.0 keep their initial weights."""

log = logging.getLogger(__name__)


class TorchBench(Suite):
    prefix = "torchbench"
    setup = "set `torchbench_dir` to a checkout of pytorch/benchmark"

    def listing(self, folders: Folders) -> Listing | None:
        if folders.torchbench is None:
            return None
        return Listing(names=tuple(_names(self._checkout(folders))))

    def entries(self, ref: str, spec: ModelSpec, folders: Folders) -> list[ModelEntry]:
        checkout = self._checkout(folders)
        files = sorted((checkout / MODELS / ref).rglob("*.py")) if ref.isidentifier() else []
        return [self.entry(ref, spec, folders, name=ref, location=checkout, files=files)]

    def load(self, entry: ModelEntry) -> LoadedModel:
        from tunemill.models.calls import as_call

        assert entry.location is not None
        names = _names(entry.location)
        if entry.ref not in names:
            raise unknown_model(entry.ref, f"the checkout {entry.location}", names)
        sys.path.insert(0, str(entry.location))
        try:
            # Some models open their data by relative paths.
            with contextlib.chdir(entry.location), _without_downloads(entry):
                cls = importlib.import_module("torchbenchmark").load_model_by_name(entry.ref)
                benchmark = cls(test="eval", device="cpu", batch_size=_batch_size(cls, entry))
                module, inputs = benchmark.get_module()
        except (ModuleNotFoundError, FileNotFoundError) as error:
            raise TunemillError(
                f"{error}; run `python install.py {entry.ref}` in {entry.location}"
            ) from error
        disable_caches(module)
        call = as_call(module, inputs)
        return LoadedModel(module.eval(), lambda index: call)

    def _checkout(self, folders: Folders) -> Path:
        if folders.torchbench is None:
            raise TunemillError(f"TorchBench models need a checkout; {self.setup}")
        checkout = folders.resolve(str(folders.torchbench))
        if not (checkout / MODELS).is_dir():
            raise TunemillError(f"{checkout} has no folder {MODELS}; {self.setup}")
        return checkout


def _batch_size(cls: type, entry: ModelEntry) -> int | None:
    """Some models refuse any but their own, though PyTorch's lists give them another."""
    if entry.batch_size is None or getattr(cls, "ALLOW_CUSTOMIZE_BSIZE", True):
        return entry.batch_size
    log.warning("%s has a fixed batch size, so %d does not apply", entry.ref, entry.batch_size)
    return None


def _names(checkout: Path) -> list[str]:
    return sorted(file.parent.name for file in (checkout / MODELS).glob("*/__init__.py"))


def _without_downloads(entry: ModelEntry) -> contextlib.ExitStack:
    """TorchBench always asks torchvision and timm for pretrained weights, and has no option."""
    from unittest import mock

    patches = contextlib.ExitStack()
    for package, function in WEIGHT_LOADERS.items():
        if entry.weights == PRETRAINED or not importlib.util.find_spec(package):
            continue
        if package == "torchvision" and entry.checkpoint:
            patches.enter_context(builds_as_published({}))
        else:
            patches.enter_context(mock.patch(f"{package}.{function}", return_value=None))
    return patches
