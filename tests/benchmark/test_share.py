"""The share of time in TVM, on bundles whose PyTorch part takes a known time."""

import pytest

from tunemill.benchmark.kernels import in_model
from tunemill.compile.stage import extract_and_compile
from tunemill.config.model import ModelSpec
from tunemill.export.exported import Exported
from tunemill.export.stage import export
from tunemill.importer.stage import import_model
from tunemill.models.entries import expand

MODELS = """
import torch
from torch import nn


class Partly(nn.Module):
    def forward(self, x):
        return torch.special.bessel_j0(x) * 2

    def get_example_inputs(self):
        return (torch.randn(4, 8),)


class Nothing(Partly):
    def forward(self, x):
        return torch.special.bessel_j0(x)


class Branching(Partly):
    def forward(self, x):
        return x * 2 if x.abs().sum() > 0 else x
"""


@pytest.fixture
def share_of(host_target, tmp_path, monkeypatch):
    """The clock advances by one at each reading, so each step takes exactly one tick."""

    class Clock:
        now = 0

        def perf_counter(self):
            self.now += 1
            return self.now

    def measured(name, **options):
        (tmp_path / "net.py").write_text(MODELS)
        spec = ModelSpec(model=f"path:net.py,class:{name}", **options)
        exported, imported, bundle = (tmp_path / each for each in ("export", "import", "bundle"))
        export(*expand([spec], base=tmp_path), exported)
        imported.mkdir()
        import_model(exported, imported)
        extract_and_compile(imported, host_target, None, "auto", bundle)
        sample = next(iter(Exported(exported).samples), exported)
        monkeypatch.setattr(in_model, "time", Clock())
        return in_model.tvm_share(bundle, Exported(sample).arrays()[0].inputs, threads=1)

    return measured


def test_nothing_compiled_is_no_share(share_of):
    assert share_of("Nothing") == 0


def test_a_tvm_step_counts_against_a_pytorch_step(share_of):
    assert share_of("Partly") == 1 / 2


@pytest.mark.slow
def test_a_dynamic_bundle_counts_the_program_that_runs(share_of):
    assert share_of("Partly", dynamic={"n": {"axes": {"x": 0}, "max": 4, "samples": 3}}) == 1 / 2


@pytest.mark.slow
def test_python_code_between_subgraphs_counts_as_pytorch(share_of):
    """Two subgraphs of one tick each, and a tick before, between and after them."""
    assert share_of("Branching") == 2 / 5
