"""Real weights, from the hub, through to a bundle."""

import pytest
import torch

import tunemill
from tunemill.compiler.stage import compile_bundle
from tunemill.frontend.stage import import_model

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.mark.slow
def test_minilm_embeds_padded_sentences(export, host_target, tmp_path):
    from transformers import AutoModel, AutoTokenizer

    exported = export(f"huggingface:{MINILM}", weights="pretrained", batch_size=2, seq_len=16)
    imported, bundle = tmp_path / "imported", tmp_path / "bundle"
    imported.mkdir()
    import_model(exported.folder, imported)
    compile_bundle(imported, host_target, None, "auto", bundle)

    sentences = ["The mill turns.", "Water drives the wheel, and the wheel drives the stones."]
    tokenizer = AutoTokenizer.from_pretrained(MINILM)
    inputs = tokenizer(sentences, padding="max_length", max_length=16, return_tensors="pt")
    with torch.no_grad():
        expected = AutoModel.from_pretrained(MINILM)(**inputs)
    actual = tunemill.load(bundle)(**inputs)
    assert type(actual) is type(expected)
    torch.testing.assert_close(dict(actual), dict(expected), rtol=1e-4, atol=1e-4)
