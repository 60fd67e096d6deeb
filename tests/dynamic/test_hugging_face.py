"""A Hugging Face encoder through the real stages, with only its tokens' axes named."""

import math

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from transformers import AutoConfig, AutoModel, AutoTokenizer, pipeline

import tunemill
from tunemill.benchmark.check import check
from tunemill.bundle.nesting import Tree
from tunemill.bundle.structure import Parameter, Signature, TensorInfo
from tunemill.compile.stage import extract_and_compile
from tunemill.config.dynamic import DimensionSpec
from tunemill.config.model import ModelSpec
from tunemill.errors import TunemillError
from tunemill.export.dynamic import with_dimensions
from tunemill.export.exported import Exported
from tunemill.export.stage import export
from tunemill.importer.stage import find_wrong_operator, import_model
from tunemill.models.build import build
from tunemill.models.entries import expand
from tunemill.models.sources.huggingface_inputs import FILLS

DYNAMIC = {
    "batch": {"axes": {"input_ids": 0}, "max": 2, "samples": 1},
    "seq": {"axes": {"input_ids": 1}, "min": 6, "max": 8, "samples": 8},
}
TEXTS = ["a b c d", "b b a c d e", "e d c b a", "c c c c", "a e a e a e"]


@pytest.fixture(scope="module")
def stages(tiny_encoder, host_target, tmp_path_factory):
    exported, imported, bundle = map(tmp_path_factory.mktemp, ("export", "import", "bundle"))
    spec = ModelSpec(model=f"huggingface:{tiny_encoder}", seq_len=8, dynamic=DYNAMIC)
    with torch.no_grad():
        export(*expand([spec], base=tiny_encoder), exported)
        import_model(exported, imported)
        extract_and_compile(imported, host_target, None, "auto", bundle)
    return exported, bundle


@torch.no_grad()
def test_the_masks_follow_the_tokens_and_differ_within_a_batch(stages):
    exported, bundle = stages
    model, whole = tunemill.load(bundle), Exported(exported)
    assert check(model.run, whole, "auto").status == "pass"
    position = [info.name for info in model.signature.inputs].index("attention_mask")
    masks = [case.inputs[position] for case in whole.cases()]
    assert any(len(mask.unique(dim=0)) > 1 for mask in masks)
    assert model(torch.ones(2, 7, dtype=torch.int64)).last_hidden_state.shape == (2, 7, 16)
    assert find_wrong_operator(exported) is None


@pytest.mark.parametrize("batch_size", [1, 2, 5])
def test_a_pipeline_takes_the_stand_in_and_the_bundles_own_tokenizer(
    stages, tiny_encoder, batch_size
):
    original = pipeline("feature-extraction", str(tiny_encoder))
    bundle = stages[1]
    stand_in = tunemill.wrap(bundle, original.model)
    fast = pipeline("feature-extraction", stand_in, tokenizer=AutoTokenizer.from_pretrained(bundle))
    expected = original(TEXTS, batch_size=batch_size)
    original.model.embeddings.word_embeddings.weight.data.fill_(torch.nan)
    for answer, wanted in zip(fast(TEXTS, batch_size=batch_size), expected, strict=True):
        np.testing.assert_allclose(answer, wanted, atol=1e-5)
    assert stand_in.bundle_calls == math.ceil(len(TEXTS) / batch_size)
    assert AutoConfig.from_pretrained(bundle).hidden_size == stand_in.config.hidden_size == 16


@pytest.mark.parametrize("batch_size", [1, 2, 5])
def test_sentence_transformers_encodes_with_the_stand_in(stages, tiny_encoder, batch_size):
    original = SentenceTransformer(str(tiny_encoder), device="cpu")
    fast = tunemill.wrap(stages[1], original)
    expected = original.encode(TEXTS)
    original[0].model.embeddings.word_embeddings.weight.data.fill_(torch.nan)
    np.testing.assert_allclose(fast.encode(TEXTS, batch_size=batch_size), expected, atol=1e-5)
    assert fast[0].model.bundle_calls == math.ceil(len(TEXTS) / batch_size)
    assert fast.bundle == stages[1]


def test_the_stand_in_follows_the_conventions_of_transformers(stages, tiny_encoder):
    original = AutoModel.from_pretrained(tiny_encoder)
    stand_in, tokens = tunemill.wrap(stages[1], original), torch.ones(1, 7, dtype=torch.int64)
    assert isinstance(stand_in, type(original))
    assert (stand_in.device, stand_in.dtype) == (original.device, original.dtype)
    defaults = {"position_ids": None, "output_attentions": False, "use_cache": False}
    answer = stand_in(tokens, **defaults, return_dict=True)
    assert type(answer) is type(original(tokens))
    assert stand_in(tokens, return_dict=False)[0].equal(answer.last_hidden_state)
    for other in ({"output_hidden_states": True}, {"position_ids": tokens}, {"use_cache": True}):
        with pytest.raises(TunemillError, match=f"built without {next(iter(other))}"):
            stand_in(tokens, **other)
    original.config.output_hidden_states = True
    with pytest.raises(TunemillError, match="built without output_hidden_states"):
        stand_in(tokens)


@pytest.mark.parametrize("embedding", [True, "unnormalized"])
def test_an_embedding_is_what_encode_gives(tiny_encoder, embedding):
    spec = ModelSpec(model=f"huggingface:{tiny_encoder}", embedding=embedding)
    module = build(*expand([spec], base=tiny_encoder)).module
    original = SentenceTransformer(str(tiny_encoder), device="cpu")
    expected = original.encode(TEXTS, normalize_embeddings=embedding is True)
    inputs = original.tokenizer(TEXTS, padding=True, return_tensors="pt")
    np.testing.assert_allclose(module(**inputs), expected, atol=1e-6)
    assert np.allclose(np.linalg.norm(expected, axis=1), 1) == (embedding is True)


def signature_with(specs, **shapes):
    tensor = Tree(kind="tensor")
    signature = Signature(
        parameters=[
            Parameter(name=name, tree=tensor, by_keyword=True, fill=FILLS.get(name))
            for name in shapes
        ],
        returns=tensor,
        inputs=[TensorInfo(name=name, shape=each, dtype="int64") for name, each in shapes.items()],
        outputs=(),
    )
    specs = {name: DimensionSpec(axes=axes, max=256, samples=[8]) for name, axes in specs.items()}
    return with_dimensions(signature, specs, seed=0)


def test_the_mask_follows_the_encoders_tokens_and_not_the_decoders():
    shapes = dict.fromkeys(("input_ids", "attention_mask", "decoder_input_ids"), (1, 8))
    specs = {"source": {"input_ids": 1}, "target": {"decoder_input_ids": 1}}
    source, target = signature_with(specs, **shapes).dimensions
    assert (source.axes, target.axes) == (((0, 1), (1, 1)), ((2, 1),))


def test_two_long_leading_axes_share_the_budget_of_programs():
    specs = {name: {name: 0} for name in "ab"}
    first, second = signature_with(specs, a=(8,), b=(8,)).dimensions
    assert len(first.buckets) * len(second.buckets) <= 64
