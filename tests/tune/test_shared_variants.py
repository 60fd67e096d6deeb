"""Tuned kernels that read one weight take one variant, unless that would cost speed."""

import pytest
import torch
from torch import nn

import tunemill
from tunemill.bundle.kernels import KERNELS_FILE, KernelList
from tunemill.compile.stage import compile_bundle
from tunemill.extract.stage import extract
from tunemill.importer.stage import import_module


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(192, 192)

    def forward(self, x, y):
        return self.layer(x), self.layer(y)


@pytest.mark.parametrize(("slowdown", "copies"), [(1.03, 1), (1.1, 2)])
def test_winners_of_different_variants(results, tmp_path, slowdown, copies):
    model, inputs = Twice(), (torch.randn(12, 192), torch.randn(40, 192))
    imported, lowered, bundle = (tmp_path / name for name in ("imported", "lowered", "bundle"))
    import_module(model, inputs, imported, check=False)
    tasks = [use.task for use in extract(imported, results.target, "auto", lowered).tasks]
    fastest = dict(zip((task.id for task in tasks), tasks[0].variants, strict=False))

    def latency(task, variant, _):
        return 100.0 if variant == fastest[task.id] else 100.0 * slowdown

    results.simulate({"net": tasks}, latency, trials_per_task=4)
    results.merge()
    assert len({results.best_search(task).winner.variant for task in tasks}) == 2

    compile_bundle(imported, lowered, results.target, results.database, bundle)
    kernels = KernelList.read(bundle / KERNELS_FILE).kernels
    assert all(kernel.tuned for kernel in kernels)
    assert len({kernel.variant for kernel in kernels}) == copies
    assert (bundle / "tvm0.weights").stat().st_size // model.layer.weight.nbytes == copies
    torch.testing.assert_close(tunemill.load(bundle)(*inputs), model(*inputs))
