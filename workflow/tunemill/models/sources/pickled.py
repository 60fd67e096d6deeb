"""`pickle:FILE`: a live module and its example inputs, as `tunemill.optimize` saves them."""

from pathlib import Path
from typing import Any

from tunemill.config.model import ModelSpec
from tunemill.errors import TunemillError
from tunemill.models.entry import ModelEntry
from tunemill.models.sources import huggingface
from tunemill.models.sources.base import Call, Folders, LoadedModel, Source

TOKENIZER_FOLDER = "tokenizer"
"""Beside the file, if the model has one."""


class Pickled(Source):
    prefix = "pickle"
    own_weights = True
    prepares = frozenset({"texts"})

    def entries(self, ref: str, spec: ModelSpec, folders: Folders) -> list[ModelEntry]:
        file = folders.file(ref)
        files = [file, *sorted(file.with_name(TOKENIZER_FOLDER).glob("*"))]
        return [self.entry(file.name, spec, folders, name=file.stem, location=file, files=files)]

    def load(self, entry: ModelEntry) -> LoadedModel:
        from tunemill.models.calls import with_batch_size
        from tunemill.models.sources.huggingface_inputs import FILLS

        assert entry.location is not None
        module, args, kwargs = unpickle(entry.location)
        call = with_batch_size(lambda: Call(args, kwargs), entry.batch_size)
        fills = FILLS if huggingface.is_transformers_model(module) else {}
        huggingface.disable_caches(module)
        return LoadedModel(module.eval(), lambda index: call, fills)

    def tokenizer(self, entry: ModelEntry, module: Any) -> Any:
        assert entry.location is not None
        if not (folder := entry.location.with_name(TOKENIZER_FOLDER)).is_dir():
            raise TunemillError("the model has no tokenizer; pass `tokenizer`, or give tensors")
        return huggingface.HuggingFace().tokenizer(
            entry.model_copy(update={"ref": str(folder)}), module
        )

    def save_preprocessing(self, entry: ModelEntry, module: Any, folder: Path) -> None:
        assert entry.location is not None
        if huggingface.is_transformers_model(module):
            huggingface.save_config(module, folder)
        if entry.location.with_name(TOKENIZER_FOLDER).is_dir():
            self.tokenizer(entry, module).save_pretrained(folder)


def unpickle(file: Path) -> Any:
    """Its tensors are mapped copy-on-write, so no process changes the file."""
    import torch

    return torch.load(file, map_location="cpu", weights_only=False, mmap=True)
