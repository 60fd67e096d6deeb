"""Data that a suite's own tokenizer or preprocessing turns into inputs."""

import numpy as np
import pytest
from PIL import Image

from tunemill.errors import ModelError, TunemillError
from tunemill.examples.readers.texts import read_lines

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghij"]
TINY = {"hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8, "num_hidden_layers": 0}
TEXTS = ["a", "b c", "d e f", "g h i j", "a b c d e f g h i j", "j i", "c c c"]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    transformers = pytest.importorskip("transformers")
    folder = tmp_path_factory.mktemp("bert")
    config = transformers.BertConfig(vocab_size=len(WORDS), **TINY)
    transformers.BertModel(config).save_pretrained(folder)
    transformers.BertTokenizer({word: at for at, word in enumerate(WORDS)}).save_pretrained(folder)
    (folder / "texts.txt").write_text("\n".join([*TEXTS, "", "A"]))
    return folder


def decoded(calls):
    """Each row's words, which must stand between the two special tokens."""
    texts = []
    for call in calls:
        for ids, mask in zip(call.inputs[0][: call.rows], call.inputs[1], strict=False):
            first, *words, last = (WORDS[token] for token in ids[mask == 1])
            assert (first, last, ids[mask == 0].sum()) == ("[CLS]", "[SEP]", 0)
            texts.append(" ".join(words))
    return sorted(texts)


def test_texts_are_padded_and_truncated_to_a_static_length(subject, bert):
    examples = subject(f"huggingface:{bert}", seq_len=6, batch_size=2).examples(bert / "texts.txt")
    calls = [*examples.calibration, *examples.held_out]
    assert {call.inputs[0].shape for call in calls} == {(2, 6)}
    assert decoded(calls) == sorted(text[:7] for text in TEXTS)


@pytest.mark.slow
def test_texts_keep_their_lengths_within_a_dynamic_range(subject, bert):
    dynamic = {"seq": {"axes": {"input_ids": 1}, "min": 4, "max": 9, "samples": [6]}}
    examples = subject(f"huggingface:{bert}", seq_len=6, dynamic=dynamic).examples(
        bert / "texts.txt"
    )
    calls = [*examples.calibration, *examples.held_out]
    assert sorted(call.inputs[0].shape[1] for call in calls) == [4, 4, 4, 5, 5, 6, 9]
    fitted = examples.at([(1, 6)] * 3)
    assert decoded([*fitted.calibration, *fitted.held_out]) == sorted(text[:7] for text in TEXTS)
    assert all(call.inputs[1].all() for call in examples.other_sizes)
    assert {call.inputs[0].shape[1] for call in examples.other_sizes} == set(range(4, 10))


def test_a_folder_without_a_tokenizer_is_refused(subject, bert, tmp_path):
    model = subject(f"huggingface:{bert}", seq_len=6, batch_size=2)
    before = model.model(data=str(bert / "texts.txt"))
    moved = {file: file.rename(tmp_path / file.name) for file in list(bert.glob("tokenizer*"))}
    try:
        after = model.model(data=str(bert / "texts.txt"))
        assert after.examples_fingerprint != before.examples_fingerprint
        with pytest.raises(ModelError, match="has no tokenizer"):
            model.examples(bert / "texts.txt")
    finally:
        for file, away in moved.items():
            away.rename(file)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_lines_read_alike_however_they_were_saved(tmp_path, encoding):
    file = tmp_path / "texts.txt"
    file.write_bytes("\r\ncafé \r\n\t\r\none\u2028text\rcafé".encode(encoding))
    assert read_lines(file) == {"café": 2, "one\u2028text": 4}


@pytest.mark.parametrize(
    ("content", "message"),
    [(b" \n", "holds no text"), (b"tea\r\ncaf\xe9\n", "not UTF-8 text.* line 2")],
)
def test_a_bad_text_file_is_refused(tmp_path, content, message):
    (tmp_path / "texts.txt").write_bytes(content)
    with pytest.raises(TunemillError, match=message):
        read_lines(tmp_path / "texts.txt")


@pytest.fixture
def pictures(tmp_path):
    """Four plain greys, 51 apart, saved in different ways among files that are no images."""
    folder = tmp_path / "pictures"
    (folder / "more").mkdir(parents=True)
    Image.new("RGB", (50, 40), (51,) * 3).save(folder / "a.PNG")
    Image.new("L", (9, 30), 102).save(folder / "more" / "b.jpg")
    Image.new("RGBA", (40, 40), (153, 153, 153, 255)).save(folder / "c.png")
    Image.fromarray(np.full((40, 40), 204 * 257, np.uint16)).save(folder / "d.png")
    for name in ("._a.PNG", "Thumbs.db", "notes.txt"):
        (folder / name).write_text("no image")
    return folder


def red_levels(examples):
    calls = [*examples.calibration, *examples.held_out]
    assert {call.inputs[0].shape for call in calls} == {(1, 3, 32, 32)}
    return sorted(float(call.inputs[0][0, 0].mean()) for call in calls)


GREYS = np.array([0.2, 0.4, 0.6, 0.8])


def test_images_get_a_hugging_face_models_preprocessing(subject, pictures, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.ViTConfig(image_size=32, **TINY)
    transformers.ViTModel(config).save_pretrained(tmp_path / "vit")
    processor = transformers.ViTImageProcessor(size=40, image_mean=[0.1] * 3, image_std=[2] * 3)
    processor.save_pretrained(tmp_path / "vit")
    model = subject(f"huggingface:{tmp_path}/vit")
    assert red_levels(model.examples(pictures)) == pytest.approx((GREYS - 0.1) / 2, abs=1e-5)
    (pictures / "more" / "b.jpg").write_bytes(b"<html>")
    with pytest.raises(ModelError, match=r"pictures/more/b\.jpg is not a whole image"):
        model.examples(pictures)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "mean", "std"),
    [("torchvision:squeezenet1_1", 0.485, 0.229), ("timm:test_resnet", 0.5, 0.5)],
)
def test_images_get_a_suites_preprocessing(subject, pictures, model, mean, std):
    examples = subject(model, image_size=32).examples(pictures)
    assert red_levels(examples) == pytest.approx((GREYS - mean) / std, abs=1e-5)
