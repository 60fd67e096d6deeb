import dataclasses
import re
from pathlib import Path

import pytest
import safetensors.numpy
import safetensors.torch
import torch
import yaml
from torch import nn

from tunemill.errors import ModelError, TunemillError

LINEAR = """
class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 3), nn.Dropout())

    def get_example_inputs(self):
        return (torch.randn(2, 4),)
"""
RETURNS = LINEAR + "\n    def forward(self, x):\n        return {}\n"


def test_program_and_module_give_the_references(export_code, verdict):
    exported = export_code(LINEAR)
    assert verdict(exported, exported.program().module()).passed
    assert verdict(exported, exported.flat_module()).passed
    assert exported.info.shape == "2x4"
    assert [case.exact[0].dtype for case in exported.cases()] == [torch.float64] * 3
    (linear,) = exported.program().graph.find_nodes(
        op="call_function", target=torch.ops.aten.linear.default
    )
    assert list(linear.meta["nn_module_stack"].values())[-1][0] == "0"


def test_wrong_weights_fail_and_the_tensors_are_saved(export_code, verdict, tmp_path):
    exported = export_code(LINEAR)
    module = exported.flat_module()
    module.model[0].bias[1] += 0.01
    found = verdict(exported, module, save_to=tmp_path / "failed.safetensors")
    assert (found.status, found.max_error) == ("fail_accuracy", pytest.approx(0.01, rel=1e-3))
    saved = safetensors.numpy.load_file(tmp_path / "failed.safetensors")
    assert (saved["actual.0"] - saved["expected.0"])[0, 1] == pytest.approx(0.01, rel=1e-3)


def test_the_seed_decides_weights_and_inputs(export_code):
    first, again, other = (export_code(LINEAR, seed=seed).cases()[0] for seed in (0, 0, 1))
    assert torch.equal(first.outputs[0], again.outputs[0])
    assert not torch.equal(first.outputs[0], other.outputs[0])


def test_module_has_the_exported_weights_even_if_it_builds_others(export_code, verdict):
    exported = export_code(LINEAR.replace("super()", "torch.seed(); super()"))
    assert verdict(exported, exported.flat_module()).passed


def test_nested_inputs_and_outputs(export_code, verdict):
    exported = export_code("""
        @dataclasses.dataclass
        class Result:
            top: object
            parts: dict

        class Net(nn.Module):
            def forward(self, pair, scale, *, extra):
                pair[0].mul_(scale)
                return Result(pair[0].max(0), {"sum": [pair[1] + extra["bias"], None], "n": 2})

            def get_example_inputs(self):
                return ([torch.randn(3), torch.randn(2)], 2.0), {"extra": {"bias": torch.ones(2)}}
    """)
    signature, case = exported.info.signature, exported.cases()[0]
    assert [each.name for each in signature.inputs] == ["pair[0]", "pair[1]", "extra['bias']"]
    assert verdict(exported, exported.program().module()).passed
    result = signature.result(case.outputs)
    assert dataclasses.is_dataclass(result)
    assert isinstance(result.top, torch.return_types.max)
    assert result.top.values == case.inputs[0].max() * 2
    assert result.parts == {"sum": [case.outputs[2], None], "n": 2}


def test_refused_model_has_cases_on_both_sides_of_its_branch(export_function):
    exported = export_function("torch.randn(9)", "x + 1 if x.sum() > 0 else x * 3")
    assert exported.program() is None and exported.info.refusal
    assert {bool(case.inputs[0].sum() > 0) for case in exported.cases()} == {True, False}


@pytest.mark.parametrize(
    ("example", "expression"),
    [
        ("torch.arange(5)", "torch.arange(10.0, 15.0)[x]"),
        ("torch.zeros(1, 8, dtype=torch.long)", "x * 1.5"),
        ("torch.ones(4)", "x.log()"),
        ("torch.zeros(4)", "x * 2"),
        ("torch.linspace(0.1, 0.9, 7)", "x.logit()"),
        ("torch.tensor(0.3)", "x.sin()"),
        ("torch.tensor([True, False, True, True])", "~x"),
        ("torch.randn(6)", "torch.fft.rfft(x)"),
        ("torch.randn(20)", "x[x > 0]"),
    ],
)
def test_one_fixed_example_becomes_several_valid_cases(
    export_function, verdict, example, expression
):
    exported = export_function(example, expression)
    cases = exported.cases()
    assert len(cases) > 1 and all(case.outputs[0].isfinite().all() for case in cases)
    assert verdict(exported, exported.program().module()).passed
    assert verdict(exported, lambda x: cases[0].outputs).status == "fail_accuracy"


@pytest.mark.parametrize("expression", ["x * 0", "x * 0 + 1", "x + torch.rand(4)", "x * torch.nan"])
def test_models_that_cannot_be_checked(export_function, verdict, expression):
    exported = export_function("torch.randn(4)", expression)
    assert verdict(exported, exported.flat_module()).status == "unchecked"


@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16"])
def test_batch_size_and_dtype(export_code, verdict, dtype):
    exported = export_code(LINEAR, batch_size=5, dtype=dtype)
    (output,) = exported.cases()[0].outputs
    assert (output.shape, output.dtype) == ((5, 3), getattr(torch, dtype))
    assert len(output.float().unique(dim=0)) == 5
    assert verdict(exported, exported.flat_module()).passed


def test_float64_model_is_allowed_its_own_sensitivity_and_no_more(export_function, verdict):
    exported = export_function("1 + torch.rand(200).double() * 1e-8", "(x * x - 1) * 1e8")
    assert verdict(exported, lambda x: [(x - 1) * (x + 1) * 1e8]).passed
    assert verdict(exported, lambda x: [(x * x - 1) * 1.00001e8]).status == "fail_accuracy"


@pytest.mark.parametrize(
    ("code", "status", "reason"),
    [
        ("import not_installed", "fail_load", "No module named 'not_installed'"),
        ("raise SystemExit(0)", "fail_load", "SystemExit"),
        ("class Nett(nn.Module): pass", "fail_load", "did you mean 'Nett'"),
        ("class Net: pass", "fail_load", "torch.nn.Module"),
        ("class Net(nn.Module): pass", "fail_load", "get_example_inputs"),
        (RETURNS.format("x @ torch.ones(3)"), "fail_export", "RuntimeError"),
        (RETURNS.format("x, object()"), "fail_export", "output[1] is a object"),
        (RETURNS.format("None"), "fail_export", "returns no tensor"),
    ],
)
def test_faults_become_statuses(export_code, code, status, reason):
    with pytest.raises(ModelError) as raised:
        export_code(code)
    assert raised.value.status == status
    assert reason in str(raised.value) and "\n" not in str(raised.value)


def test_model_in_a_package(export, tmp_path):
    package = tmp_path / "shop"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "base.py").write_text("import torch\nfrom torch import nn\n" + LINEAR)
    (package / "net.py").write_text("from .base import Net")
    assert export("path:shop/net.py,class:Net").info.shape == "2x4"


@pytest.mark.parametrize("file", ["plain.pt", "trainer.ckpt", "plain.safetensors"])
def test_checkpoints(export_code, tmp_path, file):
    state = {"0.weight": torch.randn(3, 4), "0.bias": torch.randn(3)}
    torch.save(state, tmp_path / "plain.pt")
    wrapped = {f"module.{name}": tensor for name, tensor in state.items()}
    torch.save({"epoch": 3, "state_dict": wrapped}, tmp_path / "trainer.ckpt")
    safetensors.torch.save_file(state, tmp_path / "plain.safetensors")
    exported = export_code(LINEAR, weights=file)
    case = exported.cases()[0]
    torch.testing.assert_close(case.outputs[0], nn.functional.linear(*case.inputs, *state.values()))
    assert tmp_path / file in exported.info.entry.files


def test_bad_checkpoints(export_code, tmp_path):
    torch.save({"0.weight": torch.randn(3, 4)}, tmp_path / "partial.pt")
    with pytest.raises(ModelError, match=r"lacks weight 0\.bias"):
        export_code(LINEAR, weights="partial.pt")
    torch.save(nn.Linear(4, 3), tmp_path / "module.pt")
    with pytest.raises(ModelError, match="more than tensors"):
        export_code(LINEAR, weights="module.pt")


def test_saved_program(export, verdict, tmp_path):
    model = nn.Bilinear(4, 2, 3)
    program = torch.export.export(model, (torch.randn(2, 4),), {"input2": torch.randn(2, 2)})
    torch.export.save(program, tmp_path / "saved.pt2")
    exported = export("saved.pt2")
    assert [each.name for each in exported.info.signature.inputs] == ["input1", "input2"]
    assert verdict(exported, lambda *inputs: [model(*inputs).detach()]).passed
    assert verdict(exported, exported.program().module()).passed
    assert verdict(exported, exported.flat_module().eval()).passed

    (tmp_path / "saved.pt2").write_bytes((tmp_path / "saved.pt2").read_bytes()[:500])
    with pytest.raises(ModelError, match="not a whole"):
        export("saved.pt2")


def test_saved_program_with_lists_among_its_arguments(export, verdict, tmp_path):
    program = torch.export.export(nn.Conv2d(2, 2, 3, stride=2), (torch.randn(1, 2, 5, 5),))
    torch.export.save(program, tmp_path / "saved.pt2")
    exported = export("saved.pt2")
    assert exported.info.hard_cases and verdict(exported, exported.flat_module()).passed


def test_the_manual_s_model(export, verdict, tmp_path):
    page = (Path(__file__).parents[2] / "docs/own-model.md").read_text()
    code, config = re.findall(r"```(?:python|yaml)\n(.*?)```", page, re.DOTALL)
    (tmp_path / "ranker.py").write_text(code)
    exported = export(*yaml.safe_load(config)["models"])
    assert verdict(exported, exported.program().module()).passed


def test_an_input_keeps_its_position_after_one_that_the_example_left_out(export_code):
    signature = export_code("""
        class Net(nn.Module):
            def forward(self, x, scale=None, bias=None, unused=3):
                return x * (1 if scale is None else scale) + bias

            def get_example_inputs(self):
                return {"x": torch.randn(3), "bias": torch.randn(3)}
    """).info.signature
    x, other = torch.ones(3), torch.zeros(3)
    assert signature.bind((x, None, other), {})[1] is other
    assert list(signature.arguments([x, other])[1]) == ["x", "bias"]
    with pytest.raises(TunemillError, match="scale must be None"):
        signature.bind((x, other), {"bias": other})


def test_a_python_number_that_follows_the_input_is_refused(export_code):
    with pytest.raises(ModelError, match=r"result changes with the input \(output\[1\]"):
        export_code("""
            class Net(nn.Module):
                def forward(self, x):
                    return x * 2, int(x.argmax())

                def get_example_inputs(self):
                    return (torch.randn(100),)
        """)


@pytest.mark.parametrize(
    ("formula", "least", "most"),
    [("(x + 1e4) - 1e4", 5e-13, 4e-12), ("(x * 50).exp().log() / 50", 0, 1e-15)],
)
def test_float64_shows_its_own_rounding_and_no_more(export_function, formula, least, most):
    """The first rounds to steps of 1.8e-12, which a change of the input's last bit would miss."""
    exported = export_function("torch.rand(100, dtype=torch.float64)", formula)
    case = exported.cases()[0]
    assert least <= (case.exact[0] - case.outputs[0]).abs().max() <= most
