"""A tied embedding through calibration, the bundle and the gate."""

import pytest

WEIGHTS = 4096 * 64
TIED = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.head = nn.Embedding(4096, 64), nn.Linear(64, 4096, bias=False)
        self.head.weight = self.words.weight

    def forward(self, tokens):
        return self.head(self.words(tokens))

    def get_example_inputs(self):
        return (torch.randint(4096, (1, 16)),)
"""
LENGTH = {"length": {"axes": {"tokens": 1}, "min": 2, "max": 24, "samples": [2, 16]}}


def copies(model, itemsize):
    files = (model.folder / "bundle").glob("*.weights")
    return sum(file.stat().st_size for file in files) / (itemsize * WEIGHTS)


def test_both_layers_are_int8_and_read_one_table(prepare):
    model = prepare(TIED)
    calibration = model.calibrate()
    assert {choice.type for choice in calibration.layers.values()} == {"int8"}
    assert model.verdict(model.bundle(calibration)).passed
    assert copies(model, 1) < 1.25


@pytest.mark.slow
def test_the_table_moves_up_with_its_output_layer(prepare):
    model = prepare(TIED, {"keep": 0.99999})
    calibration = model.calibrate()
    assert calibration.layers["words"].type == "bfloat16 weights"
    assert model.verdict(model.bundle(calibration)).passed
    assert copies(model, 2) < 1.05


@pytest.mark.slow
def test_a_model_that_is_cast_to_bfloat16(prepare):
    model = prepare(TIED, dtype="bfloat16")
    assert model.verdict(model.bundle(model.calibrate("float32")), reduced=False).passed
    assert copies(model, 2) < 1.05


@pytest.mark.slow
def test_the_programs_of_a_dynamic_bundle_read_one_table(prepare):
    model = prepare(TIED, dynamic=LENGTH)
    assert model.verdict(model.bundle(None), reduced=False).passed
    assert copies(model, 4) < 1.05
    for precision, itemsize in ("bfloat16", 2), ("int8", 1):
        assert model.verdict(model.bundle(model.calibrate(precision))).passed
        assert copies(model, itemsize) < 1.25
