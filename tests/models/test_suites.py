import json
import subprocess
import sys

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

from tunemill.accuracy import gate
from tunemill.bundle.nesting import describe, flattener
from tunemill.cli import app
from tunemill.errors import ModelError, TunemillError
from tunemill.models.build import build
from tunemill.models.random_weights import randomize_weights
from tunemill.models.sources.base import Call

LAYERS = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
}
TEXT = LAYERS | {"vocab_size": 50}
VISION = LAYERS | {"image_size": 16, "patch_size": 8}
PAIRED = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1}
PAIRED |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}


def answers(loaded, index):
    call = loaded.example(index)
    with torch.no_grad():
        result = loaded.module(*call.args, **call.kwargs)
    return flattener(describe(result, "output"), "output")(result)


@pytest.mark.parametrize(
    ("cls", "config", "inputs"),
    [
        ("BertForMultipleChoice", TEXT, ["input_ids", "attention_mask", "token_type_ids"]),
        (
            "GPT2ForSequenceClassification",
            {"n_embd": 24, "n_layer": 1},
            ["input_ids", "attention_mask"],
        ),
        (
            "BartForSequenceClassification",
            PAIRED,
            ["input_ids", "attention_mask", "decoder_input_ids"],
        ),
        ("ViTForImageClassification", VISION, ["pixel_values"]),
        (
            "CLIPModel",
            {"text_config": LAYERS, "vision_config": VISION},
            ["input_ids", "pixel_values", "attention_mask"],
        ),
        (
            "WhisperForConditionalGeneration",
            PAIRED | {"max_source_positions": 10},
            ["input_features", "decoder_input_ids"],
        ),
        ("Wav2Vec2ForCTC", LAYERS | {"conv_dim": [8] * 7}, ["input_values"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_inputs_fit_hugging_face_models(entries, cls, config, inputs):
    item = {"model": f"huggingface:{cls}", "config": config, "batch_size": 2, "seq_len": 7}
    loaded = build(*entries(item))
    assert list(loaded.example(0).kwargs) == inputs
    assert not gate.compare(answers(loaded, 1), answers(loaded, 0)).passed


def test_text_model_is_checked_on_padded_rows(export):
    exported = export("huggingface:BertModel", config=TEXT, seq_len=9)
    program, cases = exported.program(), exported.cases()
    assert cases[0].inputs[1].all() and not cases[1].inputs[1].all()
    assert "scaled_dot_product_attention" in str(program.graph)
    torch.testing.assert_close(program.module()(*cases[1].inputs), cases[1].outputs)
    result = exported.info.signature.result(cases[0].outputs)
    assert type(result).__module__.startswith("transformers")
    assert result.last_hidden_state.shape == (1, 9, 16)


def test_local_folder_keeps_its_weights(entries, tmp_path):
    from transformers import BertConfig, BertForMaskedLM, BertModel

    saved = BertForMaskedLM(BertConfig(**TEXT)).eval()
    saved.save_pretrained(tmp_path / "my bert")
    (entry,) = entries({"model": "huggingface:my bert", "architecture": "BertForMaskedLM"})
    assert [file.name for file in entry.files] == ["config.json", "model.safetensors"]
    loaded = build(entry)
    torch.testing.assert_close(answers(loaded, 1)[0], saved(**loaded.example(1).kwargs).logits)
    encoder = build(*entries("huggingface:my bert")).module
    assert (type(encoder), encoder.pooler) == (BertModel, None)
    untrained = {"model": "huggingface:my bert", "architecture": "BertForTokenClassification"}
    with pytest.raises(TunemillError, match=r"has no weight classifier\.bias"):
        build(*entries(untrained))


def test_a_weight_that_only_training_reads_may_be_missing(entries, tmp_path):
    from transformers import Wav2Vec2Config, Wav2Vec2Model

    saved = Wav2Vec2Model(Wav2Vec2Config(**LAYERS, conv_dim=[8] * 7)).eval()
    del saved.masked_spec_embed
    saved.save_pretrained(tmp_path / "speech")
    loaded = build(*entries("huggingface:speech"))
    torch.testing.assert_close(answers(loaded, 0)[0], saved(**loaded.example(0).kwargs)[0])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"config": {"num_hiden_layers": 1}}, "did you mean 'num_hidden_layers'"),
        ({"config": TEXT, "seq_len": 513}, "has 512 positions"),
    ],
)
def test_bad_hugging_face_options(export, options, reason):
    with pytest.raises(ModelError, match=reason):
        export("huggingface:BertModel", **options)


@pytest.mark.parametrize(
    ("model", "size"),
    [("torchvision:mobilenet_v2", 64), ("timm:mixer_s32_224", 224), ("timm:repvgg_a0", 64)],
)
def test_random_weights_respond_to_the_input_and_are_well_conditioned(entries, model, size):
    """As initialised, the first returns about 1e-9, the second 0, and the third a constant."""
    loaded = build(*entries({"model": model, "image_size": size}))
    (first,), (second,) = answers(loaded, 0), answers(loaded, 1)
    assert (first - second).abs().max() > 5e-3 * first.abs().max() > 1e-4
    exact = loaded.module.double()(loaded.example(0).args[0].double())
    assert gate.compare([first], [exact.float()]).passed


def test_every_random_weight_matters():
    module = nn.Sequential(nn.Conv1d(2, 8, 3), nn.LayerNorm(6), nn.BatchNorm1d(8), nn.Linear(6, 3))
    nn.init.zeros_(module[3].weight)
    x = torch.randn(1, 2, 8)
    initial = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    randomize_weights(module.eval(), Call((x,)))
    for name in ("1.weight", "1.bias", "2.running_mean", "2.running_var", "2.weight", "2.bias"):
        forgetful = torch.func.functional_call(module, {name: initial[name]}, x)
        assert not gate.compare([forgetful.detach()], [module(x).detach()]).passed, name


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """Laid out like pytorch/benchmark. `make torchbench` runs the real one."""
    package = tmp_path / "bench" / "torchbenchmark"
    for name in ("tiny", "fixed", "uninstalled"):
        (package / "models" / name).mkdir(parents=True)
    (package / "__init__.py").write_text(
        "import importlib\n"
        "def load_model_by_name(name):\n"
        "    return importlib.import_module(f'torchbenchmark.models.{name}').Model\n"
    )
    (package / "models/uninstalled/__init__.py").write_text("import its_dependency")
    (package / "models/tiny/__init__.py").write_text(
        "import torch, torchvision\n"
        "class Model:\n"
        "    def __init__(self, test, device, batch_size=None):\n"
        "        self.model = torchvision.models.squeezenet1_1(weights='DEFAULT')\n"
        "        self.inputs = (torch.randn(batch_size or 3, 3, 32, 32),)\n"
        "    def get_module(self):\n"
        "        return self.model, self.inputs\n"
    )
    (package / "models/fixed/__init__.py").write_text(
        "from ..tiny import Model as Tiny\nclass Model(Tiny):\n    ALLOW_CUSTOMIZE_BSIZE = False\n"
    )
    monkeypatch.setattr(sys, "path", list(sys.path))
    # Any download would fail the test here, before it reached the network.
    monkeypatch.setattr(torch.hub, "download_url_to_file", None)
    yield "bench"
    for name in [name for name in sys.modules if name.startswith("torchbenchmark")]:
        del sys.modules[name]


def test_torchbench(checkout, entries, export):
    assert export("torchbench:tiny", checkout).info.shape == "3x3x32x32"
    (entry,) = entries({"model": "tiny", "batch_size": 2}, torchbench_dir=checkout)
    assert len(build(entry).example(0).args[0]) == 2
    (entry,) = entries({"model": "fixed", "batch_size": 2}, torchbench_dir=checkout)
    assert len(build(entry).example(0).args[0]) == 3
    with pytest.raises(ModelError, match=r"python install\.py uninstalled"):
        export("torchbench:uninstalled", checkout)
    with pytest.raises(TunemillError, match="did you mean tiny"):
        entries("torchbench:tinny", torchbench_dir=checkout)


def test_a_torchbench_model_takes_a_checkpoint_without_a_download(checkout, entries, tmp_path):
    from torchvision.models import squeezenet1_1

    state = squeezenet1_1().state_dict()
    torch.save(state, tmp_path / "mine.pt")
    (entry,) = entries({"model": "tiny", "weights": "mine.pt"}, torchbench_dir=checkout)
    torch.testing.assert_close(build(entry).module.state_dict(), state)


def test_a_missing_suite_names_its_extra(entries, monkeypatch):
    (entry,) = entries("timm:resnet18")
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(TunemillError, match="its `timm` extra"):
        build(entry)


def test_models_command():
    listed = CliRunner().invoke(app, ["models", "resnet18"]).stdout.split()
    assert {"torchvision:resnet18", "timm:resnet18d"} <= set(listed)
    rows = json.loads(CliRunner().invoke(app, ["models", "torchvision:vgg1?", "--json"]).stdout)
    assert [row["name"] for row in rows] == ["vgg11", "vgg13", "vgg16", "vgg19"]


@pytest.mark.slow
def test_saved_hugging_face_program_loads_in_a_fresh_process(entries, tmp_path):
    loaded = build(*entries({"model": "huggingface:BertModel", "config": TEXT, "seq_len": 5}))
    program = torch.export.export(loaded.module, (), loaded.example(0).kwargs)
    torch.export.save(program, tmp_path / "bert.pt2")
    script = """
import sys
from tunemill.models.build import build
from tunemill.models.entry import ModelEntry
loaded = build(ModelEntry.model_validate_json(sys.argv[1]))
assert loaded.module(**loaded.example(0).kwargs).last_hidden_state.shape == (1, 5, 16)
"""
    (entry,) = entries("bert.pt2")
    subprocess.run([sys.executable, "-c", script, entry.model_dump_json()], check=True)


@pytest.mark.parametrize(
    ("name", "config"),
    [("BigBird", TEXT), ("Reformer", {"attn_layers": ["local"], "feed_forward_size": 8})],
)
def test_a_family_name_of_pytorchs_list_is_its_masked_language_model(entries, name, config):
    (entry,) = entries({"model": f"huggingface:{name}", "config": config, "seq_len": 8})
    loaded = build(entry)
    assert (entry.name, type(loaded.module).__name__) == (name, f"{name}ForMaskedLM")
    assert answers(loaded, 0)[0].shape[:2] == (1, 8)
