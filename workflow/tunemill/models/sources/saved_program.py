"""`FILE.pt2`: a program that `torch.export.save` wrote, with its example inputs."""

import importlib
import re
import zipfile
from pathlib import Path

from tunemill.config.model import ModelSpec
from tunemill.errors import TunemillError
from tunemill.models.entry import ModelEntry
from tunemill.models.sources.base import Call, Folders, LoadedModel, Source

SUFFIX = ".pt2"

_OUTPUT_CLASS = re.compile(rb'type\\*": \\*"(transformers\.[\w.]+)\.\w+')


class SavedProgram(Source):
    prefix = "pt2"
    own_weights = True

    def entries(self, ref: str, spec: ModelSpec, folders: Folders) -> list[ModelEntry]:
        file = folders.file(ref)
        return [self.entry(file.name, spec, folders, name=file.stem, location=file, files=[file])]

    def load(self, entry: ModelEntry) -> LoadedModel:
        import torch

        from tunemill.models.calls import with_batch_size

        assert entry.location is not None
        if not zipfile.is_zipfile(entry.location):
            raise TunemillError(
                f"{entry.location} is not a whole {SUFFIX} archive; write it with torch.export.save"
            )
        _register_output_classes(entry.location)
        with entry.location.open("rb") as file:
            program = torch.export.load(file)
        if program.example_inputs is None:
            raise TunemillError(
                f"{entry.location} holds no example inputs; save it again with them in place"
            )
        args, kwargs = program.example_inputs
        call = with_batch_size(lambda: Call(args, kwargs), entry.batch_size)
        return LoadedModel(program.module(), lambda index: call)


def _register_output_classes(file: Path) -> None:
    """PyTorch can read a Hugging Face model's output type only once its module is imported."""
    with zipfile.ZipFile(file) as archive:
        descriptions = [archive.read(name) for name in archive.namelist() if name.endswith(".json")]
    for module in set(_OUTPUT_CLASS.findall(b"".join(descriptions))):
        importlib.import_module(module.decode())
