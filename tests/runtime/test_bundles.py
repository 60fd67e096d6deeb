"""Loading a bundle and calling it."""

import json
import re
import shutil
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import tvm_ffi
from torch import nn

import tunemill
from tunemill.bundle.checks import Check, mark_never_checked, record_check
from tunemill.bundle.files import CHECKS_FILE
from tunemill.bundle.weights import ALIGNMENT, map_weights, save_weights
from tunemill.compile.stage import extract_and_compile
from tunemill.errors import AccuracyWarning, TunemillError
from tunemill.importer.stage import import_module
from tunemill.outcome import Failure, Outcome
from tunemill.paths import Layout
from tunemill.runtime.weights import read_weights

MANUAL = Path(__file__).parents[2] / "docs" / "bundles.md"


class Net(nn.Module):
    """It also returns a view of an input, one result twice, and a constant."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 64)

    def forward(self, x, ids):
        y = (x + self.table(ids)).tanh()
        return {"y": y, "again": y.clone(), "flat": x.clone().reshape(-1), "ones": torch.ones(2)}


class Divide(nn.Module):
    def forward(self, x, y):
        return x // (y - 1)


def draw():
    return torch.randn(32, 64), torch.randint(10, (32,))


@pytest.fixture(scope="module")
def build(host_target, tmp_path_factory):
    def bundle_of(module, inputs):
        imported, bundle = tmp_path_factory.mktemp("imported"), tmp_path_factory.mktemp("bundle")
        import_module(module.requires_grad_(False), inputs, imported, check=False)
        extract_and_compile(imported, host_target, None, "auto", bundle)
        return bundle

    return bundle_of


@pytest.fixture(scope="module")
def net():
    return Net()


@pytest.fixture(scope="module")
def bundle(build, net):
    return build(net, draw())


@pytest.fixture(scope="module")
def model(bundle):
    return tunemill.load(str(bundle))


@pytest.fixture
def copy(bundle, tmp_path):
    return shutil.copytree(bundle, tmp_path / "a bündle")


@pytest.fixture
def earlier(bundle, tmp_path):
    """As the first release's bundles are: run by TVM's virtual machine."""
    copy = shutil.copytree(bundle, tmp_path / "earlier")
    edit_manifest(copy, lambda fields: fields["checksums"].pop("libmodel.so"))
    edit_manifest(copy, lambda fields: fields.update(version=1))
    return copy


def edit_manifest(bundle, change):
    fields = json.loads((bundle / "manifest.json").read_text())
    change(fields)
    (bundle / "manifest.json").write_text(json.dumps(fields))


def misaligned(array):
    memory = np.empty(array.nbytes + 2 * ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT + array.itemsize
    view = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    view[...] = array
    return view


@pytest.mark.parametrize(
    "lay_out",
    [
        lambda x: x,
        lambda x: x.T.contiguous().T,
        lambda x: x.clone().requires_grad_(),
        lambda x: torch.from_numpy(misaligned(x.numpy())),
        lambda x: x.numpy(),
        lambda x: misaligned(x.numpy()),
        lambda x: np.asfortranarray(x.numpy()),
        lambda x: x.flip(0).numpy()[::-1],
        lambda x: np.frombuffer(x.numpy().tobytes(), np.float32).reshape(x.shape),
    ],
)
def test_any_layout_goes_in_and_the_same_kind_of_array_comes_out(model, net, lay_out):
    x, ids = draw()
    given = lay_out(x)
    result = model(given, ids=ids.numpy())
    assert {type(value) for value in result.values()} == {type(given)}
    torch.testing.assert_close({k: torch.as_tensor(v) for k, v in result.items()}, net(x, ids))


@pytest.mark.parametrize("lay_out", [torch.Tensor.numpy, lambda x: misaligned(x.numpy())])
def test_outputs_belong_to_the_caller(model, net, lay_out):
    x, ids = draw()
    expected = net(x, ids)
    given = lay_out(x)
    first = model(given, ids.numpy())
    given[...] = 7
    second = model(given, ids.numpy())
    for array in second.values():
        array[...] = -1
    first["again"][...] = expected["again"][...] = 0
    torch.testing.assert_close({k: torch.as_tensor(v) for k, v in first.items()}, expected)
    assert (given == 7).all()


def test_four_threads_get_their_own_answers(model, net):
    cases = [[draw() for _ in range(5)] for _ in range(4)]
    together = threading.Barrier(len(cases))

    def work(own):
        prepared = [
            (misaligned(x.numpy()), ids.numpy(), net(x, ids)["y"].numpy()) for x, ids in own
        ]
        together.wait()
        calls = (prepared[call % len(prepared)] for call in range(1000))
        return sum(np.allclose(model(x, ids)["y"], y, atol=1e-5) for x, ids, y in calls)

    with ThreadPoolExecutor(len(cases)) as pool:
        assert list(pool.map(work, cases)) == [1000] * 4


def test_without_a_library_each_bundle_applies_its_thread_count(earlier, monkeypatch):
    monkeypatch.setenv("TVM_NUM_THREADS", "1")

    def threads_after_a_call(threads):
        tunemill.load(earlier, threads=threads)(*draw())
        return tvm_ffi.get_global_func("runtime.NumThreads")()

    with ThreadPoolExecutor(1) as pool:
        assert list(pool.map(threads_after_a_call, [3, 1, 2])) == [3, 1, 2]


def test_only_a_bundle_without_a_library_needs_its_tvm(copy, earlier):
    for bundle in (copy, earlier):
        edit_manifest(bundle, lambda fields: fields.update(tvm_version="0.3.0"))
    assert "y" in tunemill.load(copy)(*draw())
    with pytest.raises(TunemillError, match=r"built with TVM 0\.3\.0"):
        tunemill.load(earlier)


@pytest.mark.parametrize(
    ("x", "ids", "message"),
    [
        (torch.zeros(32, 63), draw()[1], r"input x has shape \(32, 63\)"),
        (np.zeros((32, 64)), draw()[1], "input x has dtype float64; convert it to float32"),
        (draw()[0], [1] * 32, "the input ids is a list"),
        (draw()[0], torch.full((32,), 10), r"embedding in module model\.table.*size 10"),
        (draw()[0], torch.full((32,), -(2**40)), "outside an axis"),
    ],
)
def test_a_bad_input_is_named(model, x, ids, message):
    with pytest.raises(TunemillError, match=message):
        model(x, ids)


def test_an_integer_division_by_zero_raises_and_does_not_kill(build):
    x = torch.tensor([7, -7])
    model = tunemill.load(build(Divide(), (x, x)))
    assert model(x, torch.tensor([3, 3])).tolist() == [3, -4]
    with pytest.raises(TunemillError, match="divided by zero"):
        model(x, torch.tensor([3, 1]))


def test_a_bundle_that_is_replaced_is_loaded_anew(build, copy):
    earlier = tunemill.load(copy)
    x = torch.randn(4, dtype=torch.bfloat16)
    shutil.rmtree(copy)
    shutil.copytree(build(nn.ReLU(), (x,)), copy)
    later = tunemill.load(copy)
    torch.testing.assert_close(later(x), x.relu())
    assert later(x.float().numpy().astype("bfloat16")).tolist() == x.relu().tolist()
    assert "y" in earlier(*draw())


@pytest.mark.parametrize("pattern", ["libmodel.so", "tvm*.so", "*.weights"])
def test_a_damaged_file_is_named(copy, pattern):
    file = next(copy.glob(pattern))
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    with pytest.raises(TunemillError, match=f"damaged: {file.name} does not match"):
        tunemill.load(copy)
    file.unlink()
    with pytest.raises(TunemillError, match=f"damaged: {file.name} is missing"):
        tunemill.load(copy)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda fields: fields.update(version=99), "upgrade tunemill"),
        (lambda fields: fields["target"]["features"].append("xop"), r"lacks \(xop\)"),
        (lambda fields: fields.pop("program"), "not a whole .* bundle is damaged"),
    ],
)
def test_a_bundle_that_cannot_run_here_is_refused(copy, change, message):
    edit_manifest(copy, change)
    with pytest.raises(TunemillError, match=message):
        tunemill.load(copy)


def warning_at_load(bundle):
    with warnings.catch_warnings(record=True, action="always") as caught:
        tunemill.load(bundle)
    return " ".join(str(each.message) for each in caught if each.category is AccuracyWarning)


@pytest.mark.parametrize(
    ("statuses", "warning"),
    [
        ({}, "never checked against PyTorch"),
        ({"a": "pass"}, "^$"),
        ({"a": "pass", "b": "skipped"}, "^$"),
        ({"a": "skipped"}, r"not checked against PyTorch on a \(skipped\): the cause"),
        ({"a": "unchecked"}, r"right from wrong on a \(unchecked\): the cause"),
        ({"a": "fail_accuracy", "b": "pass"}, "gave wrong answers on a .*: the cause$"),
        ({"a": "pass", "b": "timeout"}, r"did not finish its benchmark on b \(timeout\)"),
    ],
)
def test_a_copy_of_a_bundle_warns_unless_it_passed(copy, tmp_path, statuses, warning):
    mark_never_checked(copy)
    for machine, status in statuses.items():
        record_check(copy, machine, Check(status=status, reason="the cause"))
    assert re.search(warning, warning_at_load(shutil.copytree(copy, tmp_path / "elsewhere")))


def test_a_later_check_replaces_an_earlier_one_and_holds_for_one_build(copy):
    record_check(copy, "a", Check(status="fail_run", reason="it crashed"))
    record_check(copy, "a", Check(status="pass"))
    assert not warning_at_load(copy)
    edit_manifest(copy, lambda fields: fields["target"].update(name="another"))
    assert "never checked" in warning_at_load(copy)
    (copy / CHECKS_FILE).write_text("{")
    assert "may not have passed" in warning_at_load(copy)


def test_a_bundle_of_the_first_release_is_judged_by_its_results_folder(earlier, tmp_path):
    layout = Layout(tmp_path / "results")
    bundle = shutil.copytree(earlier, layout.bundle("host", "net"))
    benchmark = layout.outcome("benchmark", "desk", "host", "net")
    wrong = Failure(stage="benchmark", status="fail_accuracy", reason="the cause", log="")
    assert not warning_at_load(earlier)
    Outcome(key="").write(benchmark)
    Outcome(key="").write(layout.outcome("compile", "host", "net"))
    assert "never checked" in warning_at_load(bundle)
    Outcome(key="", failure=wrong).write(benchmark)
    assert "gave wrong answers on desk" in warning_at_load(bundle)
    Outcome(key="").write(benchmark)
    assert not warning_at_load(bundle)


def test_another_folder_is_not_a_bundle(tmp_path):
    with pytest.raises(TunemillError, match="is not a bundle"):
        tunemill.load(tmp_path)


@pytest.fixture(scope="module")
def classifier(build):
    module = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 5))
    return module, build(module, (torch.zeros(1, 3, 224, 224),))


@pytest.mark.parametrize(
    ("heading", "absent"),
    [("Call a bundle", ["torch", "tvm"]), ("With TVM and NumPy alone", ["torch", "tunemill"])],
)
def test_the_manuals_examples_run_without_torch(classifier, tmp_path, heading, absent):
    section = MANUAL.read_text().partition(f"## {heading}\n")[2]
    example = re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]
    module, bundle = classifier
    folder = tmp_path / "results" / "bundles" / "host" / "resnet18"
    shutil.copytree(bundle, folder)
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({absent}))\n{example}\n"
        "np.savez('seen.npz', image=image, logits=logits)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    seen = np.load(tmp_path / "seen.npz")
    np.testing.assert_allclose(seen["logits"], module(torch.from_numpy(seen["image"])), atol=1e-4)


@pytest.mark.parametrize("load", [map_weights, read_weights])
def test_weights_come_back_equal_and_aligned(tmp_path, load):
    arrays = [
        np.array([True, False, True]),
        np.array(2.5, "bfloat16"),
        np.zeros((0, 3), np.int64),
        np.arange(900_000, dtype=np.float32).reshape(900, 1000).T,
    ]
    save_weights(tmp_path, "segment", arrays)
    loaded = load(tmp_path, "segment")
    for array, original in zip(loaded, arrays, strict=True):
        assert (array.dtype, array.shape) == (original.dtype, original.shape)
        assert array.tobytes() == original.tobytes()
        assert array.ctypes.data % ALIGNMENT == 0
