"""A Hugging Face encoder through the real stages, with only its tokens' axes named."""

import torch

import tunemill
from tunemill.benchmark.check import check
from tunemill.bundle.nesting import Tree
from tunemill.bundle.structure import Parameter, Signature, TensorInfo
from tunemill.compile.stage import extract_and_compile
from tunemill.config.dynamic import DimensionSpec
from tunemill.config.model import ModelSpec
from tunemill.export.dynamic import with_dimensions
from tunemill.export.exported import Exported
from tunemill.export.stage import export
from tunemill.importer.stage import find_wrong_operator, import_model
from tunemill.models.entries import expand
from tunemill.models.sources.huggingface_inputs import FILLS

TINY_BERT = {
    "model": "huggingface:BertModel",
    "seq_len": 8,
    "config": {
        **{"hidden_size": 16, "intermediate_size": 16, "vocab_size": 50},
        **{"num_hidden_layers": 1, "num_attention_heads": 2},
    },
    "dynamic": {
        "batch": {"axes": {"input_ids": 0}, "max": 2, "samples": 1},
        "seq": {"axes": {"input_ids": 1}, "min": 6, "max": 8, "samples": 8},
    },
}


@torch.no_grad()
def test_the_masks_follow_the_tokens_and_differ_within_a_batch(host_target, tmp_path):
    exported, imported, bundle = (tmp_path / name for name in ("export", "import", "bundle"))
    (entry,) = expand([ModelSpec.model_validate(TINY_BERT)], base=tmp_path)
    export(entry, exported)
    import_model(exported, imported)
    extract_and_compile(imported, host_target, None, "auto", bundle)

    model, whole = tunemill.load(bundle), Exported(exported)
    assert check(model.run, whole, "auto").status == "pass"
    position = [info.name for info in model.signature.inputs].index("attention_mask")
    masks = [case.inputs[position] for case in whole.cases()]
    assert any(len(mask.unique(dim=0)) > 1 for mask in masks)
    assert model(torch.ones(2, 7, dtype=torch.int64)).last_hidden_state.shape == (2, 7, 16)
    assert find_wrong_operator(exported) is None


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
