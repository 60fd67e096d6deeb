"""A Hugging Face encoder through the real stages, with only its tokens' axes named."""

import torch

import tunemill
from tunemill.compiler.stage import compile_bundle
from tunemill.config.model import ModelSpec
from tunemill.frontend.stage import find_wrong_operator, import_model
from tunemill.models import accuracy
from tunemill.models.entries import expand
from tunemill.models.exported import Exported
from tunemill.models.stage import export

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
    compile_bundle(imported, host_target, None, "auto", bundle)

    model, whole = tunemill.load(bundle), Exported(exported)
    assert accuracy.check(model.run, whole, "auto").status == "pass"
    position = [info.name for info in model.signature.inputs].index("attention_mask")
    masks = [case.inputs[position] for case in whole.cases()]
    assert any(len(mask.unique(dim=0)) > 1 for mask in masks)
    assert model(torch.ones(2, 7, dtype=torch.int64)).last_hidden_state.shape == (2, 7, 16)
    assert find_wrong_operator(exported) is None
