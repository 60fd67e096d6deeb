"""Every kernel family through the real tuner, and its records into a bundle."""

import torch
from torch import nn

import tunemill
from tunemill.bundle.kernels import KERNELS_FILE, KernelList
from tunemill.compile.stage import compile_bundle
from tunemill.extract.stage import extract
from tunemill.importer.stage import import_module

FAMILIES = {"product", "convolution", "window", "expansion", "attention", "rows"}


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(
            nn.Conv2d(3, 16, 3, 2, 1),
            nn.Conv2d(16, 16, 3, 1, 1),
            nn.MaxPool2d(2),
            nn.Conv2d(16, 64, 1),
            nn.ReLU6(),
            nn.Conv2d(64, 64, 3, 1, 1, groups=64),
        )
        self.norm, self.head = nn.LayerNorm(64), nn.Linear(64, 40)

    def forward(self, image):
        x = self.norm(self.trunk(image).flatten(2).mT)
        return self.head(nn.functional.scaled_dot_product_attention(x, x, x))


@torch.no_grad()
def test_every_family_is_tuned_and_its_record_applied(results, tmp_path):
    torch.manual_seed(0)
    model, image = Everything().eval(), torch.randn(1, 3, 48, 48)
    imported, bundle, lowered = tmp_path / "imported", tmp_path / "bundle", tmp_path / "lowered"
    imported.mkdir()
    import_module(model, (image,), imported, check=False)
    tasks = [use.task for use in extract(imported, results.target, "auto", lowered).tasks]
    results.tune({"net": tasks}, trials_per_task=2)

    trials = [trial for task in tasks for trial in results.trials(task)]
    assert {trial.status for trial in trials} == {"ok"}
    assert any(trial.variant.startswith("winograd") for trial in trials)
    compile_bundle(imported, lowered, results.target, results.database, bundle)
    kernels = KernelList.read(bundle / KERNELS_FILE).kernels
    assert {(k.family, k.tuned) for k in kernels if k.family in FAMILIES} == {
        (family, True) for family in FAMILIES
    }
    torch.testing.assert_close(tunemill.load(bundle)(image), model(image), rtol=1e-4, atol=1e-4)
    assert {kernel.task for kernel in kernels} == {task.id for task in tasks}
