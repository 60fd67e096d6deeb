"""`FILE.pt2`: a program that `torch.export.save` wrote, with its example inputs."""

import zipfile

from tunemill.config.model import ModelSpec
from tunemill.errors import TunemillError
from tunemill.models.entry import ModelEntry
from tunemill.models.programs import load_program, undefined_operators
from tunemill.models.sources.base import Call, Folders, LoadedModel, Source

SUFFIX = ".pt2"


class SavedProgram(Source):
    prefix = "pt2"
    own_weights = True

    def entries(self, ref: str, spec: ModelSpec, folders: Folders) -> list[ModelEntry]:
        file = folders.file(ref)
        return [self.entry(file.name, spec, folders, name=file.stem, location=file, files=[file])]

    def load(self, entry: ModelEntry) -> LoadedModel:
        from tunemill.models.calls import with_batch_size

        assert entry.location is not None
        if not zipfile.is_zipfile(entry.location):
            raise TunemillError(
                f"{entry.location} is not a whole {SUFFIX} archive; write it with torch.export.save"
            )
        if undefined := undefined_operators(entry.location):
            raise TunemillError(
                f"{entry.location} calls the custom operator {undefined[0]}, and does not hold its "
                "code; give the model's own file, as path:FILE,class:NAME"
            )
        program = load_program(entry.location)
        if program.example_inputs is None:
            raise TunemillError(
                f"{entry.location} holds no example inputs; save it again with them in place"
            )
        args, kwargs = program.example_inputs
        call = with_batch_size(lambda: Call(args, kwargs), entry.batch_size)
        return LoadedModel(program.module(), lambda index: call)
