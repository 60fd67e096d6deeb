import types

import pytest
import torch
from torch import nn

from tunemill.bundle.program import PROGRAM_FILE
from tunemill.compile.native import library
from tunemill.compile.stage import extract_and_compile
from tunemill.config.dynamic import DimensionSpec
from tunemill.export import dynamic
from tunemill.importer.stage import import_dynamic, import_module
from tunemill.models.calls import FlatModule, signature_of
from tunemill.models.sources.base import Call

WARNINGS = ("-Wall", "-Wextra", "-Werror")


class Encoder(nn.Module):
    """Wide enough for parallel kernels, and for weights that processes share."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.mix = nn.Embedding(2000, 256), nn.Linear(256, 256)
        self.requires_grad_(False)

    def forward(self, tokens):
        states = self.mix(self.words(tokens))
        return states, states.mean(1)


@pytest.fixture(scope="session")
def build(host_target, tmp_path_factory):
    """Compiles an imported model for two threads, with the C compiler's warnings as errors."""
    cpu = host_target.cpu.model_copy(update={"threads": 2})
    two_threads = host_target.model_copy(update={"threads": 2, "cpu": cpu})

    def bundle_of(imported, *flags, target=two_threads, calibration=None):
        bundle = tmp_path_factory.mktemp("bundle")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(library, "FLAGS", (*library.FLAGS, *WARNINGS, *flags))
            extract_and_compile(imported, target, None, "auto", bundle, calibration=calibration)
        return bundle

    return bundle_of


@pytest.fixture(scope="session")
def static(build, tmp_path_factory):
    module, imported = Encoder(), tmp_path_factory.mktemp("imported")
    tokens = torch.randint(2000, (2, 32))
    import_module(module, (tokens,), imported, check=False)
    return types.SimpleNamespace(
        module=module, tokens=tokens, imported=imported, bundle=build(imported)
    )


@pytest.fixture(scope="session")
def varying(build, tmp_path_factory):
    """The same model for up to 2 rows of 2 to 16 tokens."""
    module, imported = Encoder(), tmp_path_factory.mktemp("imported")
    inputs = (torch.randint(2000, (2, 5)),)
    specs = {
        "batch": DimensionSpec.model_validate({"axes": {"tokens": 0}, "max": 2, "samples": [2]}),
        "seq": DimensionSpec.model_validate(
            {"axes": {"tokens": 1}, "min": 2, "max": 16, "samples": [16]}
        ),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dynamic.Dimension, "buckets", [8, 16])
        signature = signature_of(module, Call(inputs), module(*inputs), fills={})
        signature = dynamic.with_dimensions(signature, specs, seed=0)
        examples = dynamic.tracing_inputs(inputs, signature)
        program = dynamic.export_program(FlatModule(module, signature), examples, signature)
        import_dynamic(program, signature, None, imported).write(imported / PROGRAM_FILE)
    return types.SimpleNamespace(module=module, imported=imported, bundle=build(imported))
