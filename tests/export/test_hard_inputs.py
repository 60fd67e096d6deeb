"""What the gate catches beyond ordinary inputs, and what it declines to judge."""

import json

import pytest
import torch

from tunemill.export import conditioning
from tunemill.export.exported import INFO_FILE, Exported

ROWS = "torch.randn(8, 16)"
TOKENS = "torch.randint(2, 50, (3, 12))"


def norm_with_a_rounded_mean(x):
    centered = x - x.mean(-1, keepdim=True) * (1 + 3e-7)
    return centered / (centered.square().mean(-1, keepdim=True) + 1e-12).sqrt()


@pytest.mark.parametrize(
    ("example", "expression", "nearly_right", "shown_by"),
    [
        (ROWS, "~(x > 0)", lambda x: x <= 0, "NaN"),
        (ROWS, "x.clamp(-1, 1)", lambda x: x.clamp(-1, 1) + 0 * x, "infinities"),
        (ROWS, "x.softmax(-1)", lambda x: x.exp() / x.exp().sum(-1, True), "large values"),
        (ROWS, "F.layer_norm(x, [16], eps=1e-12)", norm_with_a_rounded_mean, "constant"),
        (ROWS, "x.signbit()", lambda x: x < 0, "zero"),
        (TOKENS, "x * 1.5 * (x != 1)", lambda x: x * 1.5, "padding"),
        (f"{TOKENS}.int() - 25", "x * 4 > 0", lambda x: x > 0, "integers at their limits"),
        (
            ROWS,
            "x.nan_to_num(0, 0, 0) @ torch.eye(16)",
            lambda x: x.nan_to_num(1, 0, 0),
            "NaN",
        ),
    ],
)
def test_a_fault_that_only_a_hard_input_shows(
    export_function, verdict, example, expression, nearly_right, shown_by
):
    exported = export_function(example, expression)
    for metric in ("auto", "allclose", "cosine"):
        assert verdict(exported, exported.flat_module(), metric=metric).passed
    found = verdict(exported, nearly_right)
    assert found.status == "fail_accuracy"
    assert "on the input with" in found.reason and shown_by in found.reason


def test_masks_get_a_tail_in_their_own_sense(export_code):
    exported = export_code("""
        class Net(nn.Module):
            def forward(self, x, keep, hide):
                return x * keep + hide

            def get_example_inputs(self):
                return torch.randn(2, 8), torch.ones(2, 8), torch.zeros(2, 8, dtype=torch.bool)
    """)
    _, keep, hide = exported.case_set().hard["padding"].inputs
    assert keep.tolist() == [[1] * 4 + [0] * 4, [1] * 2 + [0] * 6]
    assert (hide == (keep == 0)).all()


@pytest.mark.parametrize(
    ("example", "expression", "dropped"),
    [
        ("torch.randn(1, 1, 8, 8)", "F.conv2d(x, torch.ones(1, 1, 3, 3))", "NaN"),
        (ROWS, "F.normalize(x - x.mean(-1, keepdim=True))", "constant, zero and tiny rows"),
        ("torch.randn(1, 2)", "x @ torch.tensor([0.3, -0.3])", "constant, zero and tiny rows"),
        (ROWS, "(x * 9).to(torch.int8)", "large values"),
        (ROWS, "(x * 3).exp()", "large values"),
        (TOKENS, "x[0].repeat_interleave(x[1].abs())", "integers at their limits"),
        (
            "torch.randn(4)",
            "next(x * (n + 1) for n in itertools.count() if x.norm() > 1 / (n + 1))",
            "zeros",
        ),
        (TOKENS, "torch.arange(50.0)[x]", "integers at their limits"),
    ],
)
def test_an_input_without_one_right_answer_is_dropped(
    export_function, verdict, monkeypatch, example, expression, dropped
):
    monkeypatch.setattr(conditioning, "_MOST_VALUE_READS", 500)  # ends the endless loop sooner
    exported = export_function(example, expression)
    assert dropped not in exported.info.hard_cases
    assert verdict(exported, exported.flat_module()).passed


@pytest.mark.parametrize(
    "expression",
    [
        "F.instance_norm(x * 100)",
        "F.instance_norm(x, eps=1e-12)",
        "F.group_norm(x, 8, eps=1e-8)",
        "F.instance_norm(x, eps=1e-12) > 0",
        "(x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 1e-6)",
    ],
)
def test_the_true_answer_passes_where_eager_gives_rounding_noise(
    export_function, verdict, expression
):
    exported = export_function("torch.randn(2, 8, 50)", expression)
    module, dtype = exported.flat_module(), exported.cases()[0].outputs[0].dtype
    assert verdict(exported, lambda x: module(x.double())[0].to(dtype)).passed
    assert verdict(exported, module).passed


def test_rounding_noise_is_found_in_a_model_that_does_not_run_in_float64(export_function, verdict):
    expression = "F.group_norm(x.float(), 8, torch.ones(8, dtype=x.dtype), eps=1e-8)"
    exported = export_function("torch.randn(2, 8, 50)", expression)
    assert exported.cases()[0].exact is None
    assert verdict(exported, lambda x: torch.group_norm(x.double(), 8, eps=1e-8).float()).passed


def test_an_output_without_one_right_answer_leaves_the_others_checked(export_function, verdict):
    exported = export_function(ROWS, "(x * 3).sin(), x.relu()")
    assert verdict(
        exported, lambda x: ((x * 3).sin() * (x.nan_to_num(0, 0, 0).abs() < 50), x.relu())
    ).passed
    found = verdict(exported, lambda x: ((x * 3).sin(), x.clamp(0, 50)))
    assert found.status == "fail_accuracy"
    assert "output[1] on the input with large values" in found.reason


def test_rounding_inside_a_fused_layer_is_allowed_for(export_code, verdict):
    exported = export_code(
        """
        class Net(nn.TransformerEncoderLayer):
            def __init__(self):
                super().__init__(16, 2, 32, batch_first=True)

            def get_example_inputs(self):
                return (torch.randn(4, 32, 16),)
        """,
        dtype="bfloat16",
    )
    assert "large values" not in exported.info.hard_cases
    assert verdict(exported, exported.program().module()).passed


@pytest.mark.parametrize(
    "second",
    [
        "x * 0",
        "(x * 1e-30 - 1).relu()",
        "x * 1e-20 + 3",
        "x.sigmoid() > 2",
        "(x * 0).argmax(-1)",
        "F.linear(x, torch.zeros(4, 16), torch.arange(4.0)).argmax(-1)",
        "(x @ torch.zeros(16) + 3).long()",
        "(x @ torch.zeros(16)).isfinite().all()",
    ],
)
def test_a_dead_output_beside_a_live_one_is_named(export_function, verdict, second):
    exported = export_function(ROWS, f"x.sin(), {second}")
    found = verdict(exported, exported.flat_module())
    assert found.status == "unchecked" and "output[1]" in found.reason


@pytest.mark.parametrize(
    "second",
    [
        "torch.zeros(3)",
        "torch.ones_like(x).cumsum(0)",
        "x.new_zeros(len(x))",
        "torch.stack([x.sigmoid() + 2, x.sigmoid()]).argmax(0)",
        "(x.sigmoid() < 2).sum()",
        "x.isnan().any()",
        "x.cumsum(0).isfinite().all(-1)",
        "x.cumsum(0).isfinite().float()",
        "x.cumsum(0).isnan().sum()",
        "(x.softmax(-1) > 1).any()",
        "torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), torch.ones(2)",
        "(x - 20).relu()",
    ],
)
def test_outputs_that_are_constant_by_design_or_that_hard_inputs_move(
    export_function, verdict, second
):
    exported = export_function(ROWS, f"x * 2, {second}")
    assert verdict(exported, exported.flat_module()).passed


def test_an_export_of_format_1_is_checked_on_the_cases_that_it_has(export_function, verdict):
    folder = export_function(ROWS, "x.sin(), torch.ones(2)").folder
    fields = json.loads((folder / INFO_FILE).read_text()) | {"version": 1}
    for name in ("hard_cases", "skipped_outputs", "steady_outputs", "uses_autograd"):
        del fields[name]
    (folder / INFO_FILE).write_text(json.dumps(fields))
    assert verdict(Exported(folder), lambda x: (x.sin(), torch.ones(2))).passed
