"""When TVM refuses a schedule, compile takes another and says so."""

import pytest
import torch
from torch import nn
from tvm import tirx

from tunemill.backends.cpu.expansion import CpuExpansion
from tunemill.backends.cpu.product import CpuProduct
from tunemill.extract.stage import extract


@pytest.fixture
def refuse(monkeypatch):
    """Make an implementation's schedule end in a primitive that TVM really refuses."""

    def patch(implementation, when=lambda *_: True):
        real = implementation.schedule

        def schedule(self, nest, choice):
            real(self, nest, choice)
            if when(self, choice):
                nest.sch.compute_inline(nest.block("acc"))

        monkeypatch.setattr(implementation, "schedule", schedule)

    return patch


def dense(check):
    parts = [nn.Linear(4, 64)]
    return check(lambda f, x: f(x).relu(), torch.randn(12, 4), parts=parts, may_fall_back=True)


def test_other_knobs(check, refuse):
    refuse(CpuProduct, lambda self, choice: choice["rows"] == self.knobs()["rows"][0])
    (kernel,) = dense(check)
    assert "'compute-inline'" in kernel.fallback and "other knobs" in kernel.fallback


def test_another_variant(check, refuse, caplog):
    refuse(CpuProduct, lambda self, _: self.variant == self.variants()[0])
    (kernel,) = dense(check)
    assert kernel.fallback.endswith(f"variant {kernel.variant}")
    assert kernel.fallback in caplog.text


def test_no_schedule_at_all(check, refuse):
    refuse(CpuProduct)
    product, *_ = dense(check)
    assert "runs unscheduled" in product.fallback


def test_the_unfused_kernels(imported, build, refuse, host_target, tmp_path):
    refuse(CpuExpansion)
    model = nn.Sequential(nn.Conv2d(4, 16, 1), nn.ReLU(), nn.Conv2d(16, 16, 3, groups=16))
    x = torch.randn(1, 4, 9, 9)
    folder = imported(model, x)
    bundle, kernels = build(folder, may_fall_back=True, out=tmp_path / "bundle")
    torch.testing.assert_close(bundle(x), model(x))
    parts = [kernel for kernel in kernels if kernel.fallback]
    assert {"product", "window"} <= {kernel.family for kernel in parts}
    assert all(kernel.fallback.endswith("so it is not fused") for kernel in parts)
    extracted = {use.task.id for use in extract(folder, host_target, "auto", tmp_path).tasks}
    assert extracted <= {task for kernel in kernels for task in (kernel.task, *kernel.replaces)}


def test_a_schedule_that_only_the_build_refuses(check, monkeypatch):
    real = CpuProduct.schedule

    def schedule(self, nest, choice):
        real(self, nest, choice)
        if self.variant == self.variants()[0]:
            broken = tirx.const(1, "int32")
            nest.sch.annotate(nest.loops("out")[0], "pragma_import_llvm", broken)

    monkeypatch.setattr(CpuProduct, "schedule", schedule)
    (kernel,) = dense(check)
    assert kernel.fallback.endswith(f"variant {kernel.variant}")
