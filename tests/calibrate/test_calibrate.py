import numpy as np
import pytest

from tunemill.bundle.kernels import KERNELS_FILE, KernelList
from tunemill.calibrate.model import InterpretedModel
from tunemill.calibrate.stage import calibrate
from tunemill.config.target import TargetConfig
from tunemill.extract.calibration import Scales
from tunemill.targets.resolve import resolve_target

# `fragile` needs small differences between large numbers. `cummax` stays in PyTorch.
WITH_OUTLIER = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.fragile, self.last = (nn.Linear(32, 32) for _ in range(3))
        self.first.bias.data += 500
        self.fragile.bias.data -= 500 * self.fragile.weight.data.sum(1)

    def forward(self, x):
        return self.last(self.fragile(self.first(x)).cummax(0).values)

    def get_example_inputs(self):
        return (torch.randn(8, 32),)
"""

PLAIN = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        return self.last(self.first(x).relu())

    def get_example_inputs(self):
        return (torch.randn(1, 8, 64),)
"""


def types(calibration):
    return {name: choice.type for name, choice in calibration.layers.items()}


def precisions(folder):
    kernels = KernelList.read(folder / KERNELS_FILE).kernels
    return [kernel.precision for kernel in kernels if kernel.family == "product"]


@pytest.fixture(scope="module")
def outlier(prepare):
    model = prepare(WITH_OUTLIER)
    calibration = model.calibrate()
    return model, calibration, model.bundle(calibration)


def test_only_the_outlier_layer_is_moved_back_up(outlier):
    model, calibration, bundle = outlier
    assert bundle.manifest.fallback_ops == 1
    assert list(types(calibration).values()) == ["int8", "float32", "int8"]
    assert "moved up to keep the quality" in calibration.layers["fragile"].reason
    assert sorted(set(precisions(model.folder / "bundle"))) == ["float32", "int8"]
    verdict = model.verdict(bundle)
    assert verdict.passed, verdict
    assert 0.99 < calibration.quality < 1 and not calibration.is_real


def test_the_interpreter_gives_the_bundles_numbers(outlier):
    model, calibration, bundle = outlier
    run = InterpretedModel(model.imported, model.target, 1).using(calibration)
    inputs = model.examples.held_out[0].inputs
    np.testing.assert_array_equal(run(inputs), bundle.run(inputs))


def test_a_planted_wrong_scale_fails_the_gate(outlier):
    model, calibration, _ = outlier
    low, high, mean = calibration.scales["first"].arrays()
    scales = calibration.scales | {"first": Scales.of(low / 20, high / 20, mean)}
    bundle = model.bundle(calibration.model_copy(update={"scales": scales}), "planted")
    verdict = model.verdict(bundle)
    assert verdict.status == "fail_accuracy" and "below the 0.99 to keep" in verdict.reason


def test_the_stock_space_says_that_it_stays_in_float32(outlier):
    model = outlier[0]
    found = calibrate(model.imported, model.target, "stock", "int8", model.examples, model.quality)
    ((kind, reason),) = [(each.type, each.reason) for each in found.layers.values()]
    assert kind == "float32" and "`space: stock`" in reason


@pytest.mark.slow
def test_the_same_inputs_give_the_same_calibration(outlier):
    model, calibration, _ = outlier
    assert model.calibrate() == calibration


@pytest.mark.slow
@pytest.mark.parametrize(
    "description",
    ["llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a76", "llvm -mcpu=haswell"],
)
def test_another_processors_arithmetic_is_calibrated_here(outlier, description):
    calibration = outlier[0].calibrate(target=resolve_target(TargetConfig(target=description)))
    assert list(types(calibration).values()) == ["int8", "float32", "int8"]
    assert 0.99 < calibration.quality < 1


@pytest.mark.slow
def test_bfloat16_needs_no_scales_and_moves_the_outlier_too(outlier):
    model = outlier[0]
    target = resolve_target(TargetConfig(target="llvm -mtriple=x86_64-linux-gnu -mcpu=znver4"))
    calibration = model.calibrate("bfloat16", target)
    assert list(types(calibration).values()) == ["bfloat16", "float32", "bfloat16"]
    assert not calibration.scales


@pytest.mark.slow
def test_keeping_everything_ends_in_float32(prepare):
    calibration = prepare(PLAIN, {"keep": 1}).calibrate()
    assert set(types(calibration).values()) == {"float32"}
    assert calibration.quality == 1


def test_a_dynamic_model_has_one_calibration_for_all_its_programs(prepare):
    length = {"axes": {"x": 1}, "min": 2, "max": 40, "samples": [2, 16]}
    model = prepare(PLAIN, dynamic={"length": length})
    calibration = model.calibrate()
    assert types(calibration) == {"first": "int8", "last": "int8"}
    assert calibration.layers["first"].multiplications == 2 * 64 * 64
    verdict = model.verdict(model.bundle(calibration))
    assert verdict.passed and verdict.quality < 1, verdict
    assert set(precisions(model.folder / "bundle")) == {"int8"}


@pytest.mark.slow
def test_shared_weights_are_moved_up_together(prepare):
    code = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.a, self.b, self.c = (nn.Linear(32, 32) for _ in range(3))
            self.lower, self.upper = nn.LSTMCell(32, 32), nn.LSTMCell(32, 32)
            self.across = nn.Linear(8, 8)

        def forward(self, x, y):
            h = self.a(x) + self.c(y) + self.b(x * 10) + self.b(x) + self.b(y) + self.across(y.T).T
            lower = upper = (x, y)
            for _ in range(3):
                lower = self.lower(h, lower)
                upper = self.upper(lower[0], upper)
            return upper[0], h

        def get_example_inputs(self):
            return torch.randn(8, 32), torch.randn(8, 32)
    """
    model = prepare(code, {"keep": 0.99995})
    calibration = model.calibrate()
    assert "int8" in types(calibration).values() and len(set(types(calibration).values())) > 1
    assert model.verdict(model.bundle(calibration)).passed


@pytest.mark.slow
def test_the_subgraphs_of_a_model_that_branches_are_calibrated(prepare):
    branch = "h = self.first(x).relu()\n        return self.last(h) if h.max() < 1e4 else h"
    model = prepare(PLAIN.replace("return self.last(self.first(x).relu())", branch))
    calibration = model.calibrate()
    assert list(types(calibration).values()) == ["int8", "int8"]
    verdict = model.verdict(model.bundle(calibration))
    assert verdict.passed and verdict.quality < 1, verdict


@pytest.mark.slow
def test_layers_that_read_merged_products_are_observed(prepare):
    code = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.down = nn.ModuleList(nn.Linear(32, 16) for _ in range(2))
            self.up = nn.ModuleList(nn.Linear(16, 32) for _ in range(2))

        def forward(self, x):
            a, b = (up(down(x)) for down, up in zip(self.down, self.up))
            return a * b

        def get_example_inputs(self):
            return (torch.randn(8, 32),)
    """
    assert list(types(prepare(code).calibrate()).values()) == ["int8"] * 4


def test_a_bfloat16_model_loses_nothing_and_passes_the_ordinary_gate(prepare):
    code = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.layer = nn.Linear(64, 64)

        def forward(self, x):
            h = self.layer(x)
            wide = (h.float() / 3) @ self.layer.weight.float().flip(0)
            return nn.functional.scaled_dot_product_attention(h, h, h), wide

        def get_example_inputs(self):
            return (torch.randn(1, 8, 64),)
    """
    model = prepare(code, dtype="bfloat16")
    calibration = calibrate(model.imported, model.target, "auto", "float32")
    chosen = types(calibration)
    assert chosen.pop("layer").startswith("bfloat16")
    assert sorted(chosen.values()) == ["bfloat16 weights", "float32"]
    verdict = model.verdict(model.bundle(calibration), reduced=False)
    assert verdict.passed, verdict
