"""A checkpoint or saved program gives the model that it was saved from."""

import re
import zipfile

import pytest
import safetensors.torch
import timm
import torch
from torch import nn
from torchvision import models

from tunemill.errors import TunemillError
from tunemill.models.build import build
from tunemill.models.sources import SOURCES

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch):
    monkeypatch.setattr(torch.hub, "download_url_to_file", None)


@pytest.fixture
def entry_of(entries, tmp_path):
    def saved(model, state, **options):
        torch.save(state, tmp_path / "weights.pt")
        return entries({"model": model, "weights": "weights.pt", **options})[0]

    return saved


def assert_same_answers(loaded, original, size):
    x = torch.randn(1, 3, size, size)
    with torch.no_grad():
        torch.testing.assert_close(loaded.module(x), original.eval()(x), rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("name", "arguments", "config"),
    [
        ("googlenet", {"transform_input": True, "aux_logits": False, "num_classes": 3}, {}),
        pytest.param("googlenet", {"transform_input": True}, {}, marks=slow),
        pytest.param("googlenet", {}, {"weights": None, "init_weights": False}, marks=slow),
        pytest.param("inception_v3", {"transform_input": True}, {}, marks=slow),
        pytest.param("inception_v3", {}, {"transform_input": False}, marks=slow),
    ],
)
def test_inputs_are_transformed_as_for_published_weights(entry_of, name, arguments, config):
    original = models.get_model(name, init_weights=False, **arguments)
    entry = entry_of(f"torchvision:{name}", original.state_dict(), config=config)
    loaded = build(entry)
    assert loaded.module.transform_input == original.transform_input
    assert_same_answers(loaded, original, 80)
    assert bool(SOURCES["torchvision"].assumption(entry)) == (not config)


@slow
@pytest.mark.parametrize(
    ("name", "arguments", "size"),
    [
        ("deeplabv3_mobilenet_v3_large", {"aux_loss": True, "weights_backbone": None}, 32),
        ("deeplabv3_mobilenet_v3_large", {"num_classes": 2, "weights_backbone": None}, 32),
        ("vit_b_32", {"image_size": 64}, 64),
    ],
)
def test_heads_and_sizes_are_the_checkpoints(entry_of, name, arguments, size):
    original = models.get_model(name, **arguments)
    loaded = build(entry_of(f"torchvision:{name}", original.state_dict()))
    assert loaded.module.state_dict().keys() == original.state_dict().keys()
    assert_same_answers(loaded, original, size)


@slow
@pytest.mark.parametrize(
    ("frozen", "config", "eps"),
    [
        (True, {}, 0),
        (False, {}, 1e-5),
        (True, {"weights": None, "weights_backbone": "DEFAULT"}, 1e-5),
    ],
)
def test_a_detectors_batch_norms_are_as_it_was_trained(entry_of, frozen, config, eps):
    state = models.get_model("retinanet_resnet50_fpn", weights_backbone=None, num_classes=5)
    state = state.state_dict()
    for name in [name for name in state if frozen and name.endswith("num_batches_tracked")]:
        del state[name]
    module = build(entry_of("torchvision:retinanet_resnet50_fpn", state, config=config)).module
    assert (module.backbone.body.bn1.eps, module.head.classification_head.num_classes) == (eps, 5)


@slow
def test_the_older_names_in_published_files_load(entry_of):
    original = models.densenet121()
    older = {
        re.sub(r"(denselayer\d+\.\D+)(\d)", r"\1.\2", name): tensor
        for name, tensor in original.state_dict().items()
        if not name.endswith("num_batches_tracked")
    }
    assert_same_answers(build(entry_of("torchvision:densenet121", older)), original, 32)


def test_safetensors_load_into_a_model_that_asks_for_their_version(entries, tmp_path):
    original = models.mnasnet0_5()
    safetensors.torch.save_model(original, tmp_path / "w.safetensors")
    (entry,) = entries({"model": "torchvision:mnasnet0_5", "weights": "w.safetensors"})
    assert_same_answers(build(entry), original, 32)


def test_timm_builds_as_for_published_weights(entry_of):
    original = timm.create_model("fbnetc_100", bn_eps=1e-3, num_classes=7)
    entry = entry_of("timm:fbnetc_100", original.state_dict())
    assert_same_answers(build(entry), original, 32)
    assert "bn_eps" in SOURCES["timm"].assumption(entry)


def test_a_weight_of_another_shape_is_named(entry_of):
    state = models.shufflenet_v2_x1_0().state_dict()
    with pytest.raises(TunemillError, match=r"does not fit the model .size mismatch for stage2"):
        build(entry_of("torchvision:shufflenet_v2_x0_5", state))


class Positions(nn.Linear):
    def forward(self, x):
        return super().forward(x) + torch.arange(3, device=x.device)


def test_a_program_that_was_saved_on_a_gpu_loads_on_the_cpu(entries, tmp_path, monkeypatch):
    """The archive is given the marks that a GPU leaves: on its tensors, and in its graph."""
    original, x = Positions(4, 3), torch.randn(2, 4)
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        torch.export.save(torch.export.export(original, (x,)), tmp_path / "cpu.pt2")
    on_cpu, on_gpu = b'"type": "cpu", "index": null', b'"type": "cuda", "index": 0'
    with (
        zipfile.ZipFile(tmp_path / "cpu.pt2") as old,
        zipfile.ZipFile(tmp_path / "gpu.pt2", "w") as new,
    ):
        contents = {name: old.read(name) for name in old.namelist()}
        for name, content in contents.items():
            new.writestr(name, content.replace(on_cpu, on_gpu))
    assert sum(on_cpu in content or b"cuda:0" in content for content in contents.values()) == 3

    loaded = build(*entries("gpu.pt2"))
    torch.testing.assert_close(loaded.module(*loaded.example(0).args), original(x))
