import types

import pytest
import torch

import tunemill
from tunemill.config.dynamic import DimensionSpec
from tunemill.export import dynamic
from tunemill.models.calls import FlatModule, signature_of
from tunemill.models.sources.base import Call


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.fixture(scope="session")
def traced():
    """Exports a module, or a function of `x`, with dimensions written as in the config."""

    @torch.no_grad()
    def run(model, inputs, **dimensions):
        model = model.eval() if isinstance(model, torch.nn.Module) else Function(model)
        specs = {name: DimensionSpec.model_validate(spec) for name, spec in dimensions.items()}
        signature = signature_of(model, Call(inputs), model(*inputs), fills={})
        signature = dynamic.with_dimensions(signature, specs, seed=0)
        flat = FlatModule(model, signature)
        examples = dynamic.tracing_inputs(inputs, signature)
        program = dynamic.export_program(flat, examples, signature)
        return types.SimpleNamespace(flat=flat, signature=signature, program=program)

    return run


@pytest.fixture(scope="session")
def built(host_target, tmp_path_factory):
    """Imports and compiles what `traced` gave. Returns the bundle's folder and the loaded model."""
    from tunemill.bundle.program import PROGRAM_FILE
    from tunemill.compile.stage import extract_and_compile
    from tunemill.importer.stage import import_dynamic

    @torch.no_grad()
    def run(exported):
        imported, bundle = tmp_path_factory.mktemp("imported"), tmp_path_factory.mktemp("bundle")
        program = import_dynamic(exported.program, exported.signature, None, imported)
        program.write(imported / PROGRAM_FILE)
        extract_and_compile(imported, host_target, None, "auto", bundle)
        return bundle, tunemill.load(bundle)

    return run


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    """A sentence-transformers folder, whose tokens are the letters a to e."""
    from sentence_transformers import SentenceTransformer
    from transformers import BertConfig, BertModel, BertTokenizer

    plain, folder = tmp_path_factory.mktemp("plain"), tmp_path_factory.mktemp("encoder")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcde"]
    BertTokenizer(vocab={word: at for at, word in enumerate(words)}).save_pretrained(plain)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 50, "initializer_range": 0.3}
    torch.manual_seed(0)
    BertModel(BertConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)).save_pretrained(
        plain
    )
    SentenceTransformer(str(plain), device="cpu").save(str(folder), create_model_card=False)
    return folder
