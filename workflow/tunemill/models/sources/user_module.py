"""`path:FILE,class:NAME`: the user's own `nn.Module`, with `get_example_inputs()`."""

from tunemill.config.model import ModelSpec
from tunemill.config.user_code import load_class, local_modules, split_reference
from tunemill.errors import TunemillError
from tunemill.models.entry import ModelEntry
from tunemill.models.sources.base import Call, Folders, LoadedModel, Source


class UserModule(Source):
    prefix = "path"
    options = frozenset({"depends_on"})
    own_weights = True

    def entries(self, ref: str, spec: ModelSpec, folders: Folders) -> list[ModelEntry]:
        path, cls = split_reference(ref)
        file = folders.file(path)
        files = [*local_modules(file), *map(folders.file, spec.depends_on)]
        return [self.entry(cls, spec, folders, name=cls, location=file, files=files)]

    def load(self, entry: ModelEntry) -> LoadedModel:
        from torch import nn

        from tunemill.models.calls import as_call, with_batch_size

        assert entry.location is not None
        module = load_class(entry.location, entry.ref)()
        if not isinstance(module, nn.Module):
            raise TunemillError(f"{entry.ref} is not a model; derive it from torch.nn.Module")
        if not hasattr(module, "get_example_inputs"):
            raise TunemillError(
                f"{entry.ref} has no get_example_inputs(); add one that returns a tuple of inputs"
            )
        module.eval()

        def draw() -> Call:
            return as_call(module, module.get_example_inputs())

        return LoadedModel(module, lambda index: with_batch_size(draw, entry.batch_size))
