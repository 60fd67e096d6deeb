"""Arrays, functions and example inputs, as calls with PyTorch's answers."""

import tracemalloc

import numpy as np
import pytest
import safetensors.torch
import torch

from tunemill.errors import ModelError, TunemillError
from tunemill.examples import probe
from tunemill.examples.readers import array_files


def as_set(rows):
    return set(map(tuple, rows.tolist()))


def test_every_example_is_on_one_side_once_with_its_label(subject, rows, features):
    model, x = subject("Classifier"), features[:21]
    examples = model.examples({"x": np.concatenate([x, x[:9]]), "labels": np.arange(30) % 21})
    calibration, held_out = rows(examples.calibration), rows(examples.held_out)
    assert examples.is_real
    assert (len(calibration), len(held_out)) == (10, 11)
    assert as_set(calibration) | as_set(held_out) == as_set(x)
    assert [(call.rows, call.filler) for call in examples.held_out] == [(4, 0), (4, 0), (3, 1)]
    for call in [*examples.calibration, *examples.held_out]:
        np.testing.assert_array_equal(call.inputs[0][: call.rows], x[call.labels])
        np.testing.assert_allclose(call.outputs[0], model.run(call.inputs)[0])


SAVED = {
    "compressed": lambda file, x: np.savez_compressed(file, x=x),
    "float64": lambda file, x: np.savez(file, x=x.astype(np.float64)),
    "big-endian": lambda file, x: np.savez(file, x=x.astype(">f4")),
    "by column": lambda file, x: np.savez(file, x=np.asfortranarray(x)),
    "in batches": lambda file, x: np.savez(file, x=x.reshape(-1, 7, 6)),
    "batches by column": lambda file, x: np.savez(file, x=np.asfortranarray(x.reshape(-1, 7, 6))),
    "reversed": lambda file, x: np.savez(file, x=x[::-1]),
    "safetensors": lambda file, x: safetensors.torch.save_file({"x": torch.tensor(x)}, file),
}


@pytest.mark.parametrize("form", SAVED)
def test_the_form_of_the_file_changes_nothing(subject, rows, features, tmp_path, monkeypatch, form):
    monkeypatch.setattr(array_files, "_BLOCK_BYTES", 1000)
    file = tmp_path / ("x.safetensors" if form == "safetensors" else "x.npz")
    SAVED[form](file, features)
    plain, other = (subject("Classifier").examples(data) for data in ({"x": features}, file))
    np.testing.assert_array_equal(rows(other.held_out), rows(plain.held_out))


def test_rows_that_depend_on_each_other_stay_together(subject, features):
    examples = subject("Running").examples({"x": features[:10]})
    calls = {
        tuple(call.inputs[0][: call.rows, 0])
        for call in [*examples.calibration, *examples.held_out]
    }
    assert calls == {tuple(features[start:10, 0][:4]) for start in (0, 4, 8)}


def test_an_input_without_a_batch_axis_is_shared_or_given_for_each_example(subject):
    ids = np.arange(40, dtype=np.int32).reshape(8, 5)
    data = {"ids": ids, "attention_mask": np.ones((8, 5), bool)}
    shared = subject("Tokens").examples(data | {"gain": 2})
    assert [(call.rows, float(call.inputs[2])) for call in shared.held_out] == [(2, 2.0)] * 2
    own = subject("Tokens").examples(data | {"gain": ids[:, 0] / 2})
    assert [call.inputs[2] * 2 - call.inputs[0][0, 0] for call in own.held_out] == [0] * 4


X = np.ones((5, 6), np.float32) * np.arange(5)[:, None]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"xs": X}, "array 'xs' in .* is not an input; did you mean 'x'"),
        ({"x": X, "label": np.arange(5)}, "did you mean 'labels'"),
        ({"labels": np.arange(5)}, "has no array 'x'"),
        ({"x": X.T}, r"x in data.npz has shape \(6, 5\), and the model needs \(examples, 6\)"),
        ({"x": X[:0]}, "x in data.npz is empty"),
        ({"x": X, "labels": np.arange(4)}, r"labels in data.npz has shape \(4,\), and x has 5"),
        ({"x": X.astype(object)}, "x in data.npz holds object values"),
        ({"x": X * 1e40}, "example 1 of data.npz: x is float64.*cannot hold"),
        ({"x": np.where(X == 3, np.nan, X)}, "NaN on example 3 of data.npz.*x holds NaN"),
    ],
)
def test_a_bad_array_is_named(subject, arrays, message):
    with pytest.raises(ModelError, match=message) as raised:
        subject("Classifier").examples(arrays)
    assert raised.value.status == "fail_load"


@pytest.mark.parametrize(
    ("ids", "message"), [(2.5, "ids is float64.*2.5"), (77, "example 3 of .*ids is 3 to 77")]
)
def test_a_bad_token_is_named(subject, ids, message):
    tokens = np.where(np.arange(5) * X[:, :5] == 9, ids, X[:, :5].astype(int))
    with pytest.raises(ModelError, match=message):
        subject("Tokens").examples({"ids": tokens, "attention_mask": X[:, :5] >= 0, "gain": 1})


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
def test_a_file_that_is_cut_short_is_refused(subject, features, tmp_path, suffix):
    file = tmp_path / f"x{suffix}"
    SAVED["compressed" if suffix == ".npz" else "safetensors"](file, features)
    file.write_bytes(file.read_bytes()[:-200])
    with pytest.raises(ModelError, match=f"is not a whole {suffix} file"):
        subject("Classifier").examples(file)


def test_a_large_compressed_file_is_read_in_little_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(array_files, "_BLOCK_BYTES", 2**18)
    x = np.zeros((2**13, 2**10), np.float32)
    x[:, 0] = np.arange(len(x))
    np.savez_compressed(tmp_path / "x.npz", x=x)
    tracemalloc.start()
    with array_files.open_arrays(tmp_path / "x.npz") as arrays:
        assert arrays["x"].rows([3, 8000])[:, 0].tolist() == [3, 8000]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 8
    monkeypatch.setattr(array_files, "MAX_ARRAY_BYTES", 2**24)
    with pytest.raises(TunemillError, match="holds 32 MiB, and the limit is 16 MiB"):
        array_files.open_arrays(tmp_path / "x.npz").__enter__()


def test_an_expensive_model_gets_a_subset(subject, rows, features, monkeypatch):
    monkeypatch.setattr(probe, "MAX_FLOPS", 40.5 * 2 * 6 * 5)
    first, second = (subject("Classifier").examples({"x": features}) for _ in range(2))
    assert len(rows(first.calibration)) == len(rows(first.held_out)) == 20
    np.testing.assert_array_equal(rows(first.held_out), rows(second.held_out))
    assert as_set(rows(first.held_out)) - as_set(features[:100])


def test_a_function_may_yield_any_form_and_any_rows(subject, rows):
    model = subject("Classifier")
    code = """
    def data():
        x = torch.arange(60.0).reshape(10, 6)
        yield x[:1]
        yield (x[1:6].numpy(),)
        yield {"x": x[6:7], "labels": [3]}
        yield (), {"x": x[5:].double()}
    """
    examples = model.examples(model.function(code, "data"))
    calls = [*examples.calibration, *examples.held_out]
    assert sorted(rows(calls)[:, 0]) == list(range(0, 60, 6))
    assert [call.labels.tolist() for call in calls if call.labels is not None] == [[3]]


def test_a_function_need_not_end(subject, rows, monkeypatch):
    monkeypatch.setattr(probe, "MAX_FLOPS", 1)
    model = subject("Classifier")
    data = model.function("def data():\n while True: yield torch.randn(3, 6)", "data")
    assert len(rows(model.examples(data).held_out)) == 4


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "yield torch.ones(2, 6); yield torch.ones(2, 7)",
            r"item 2 of data\(\).* x has shape \(2, 7",
        ),
        ("yield torch.ones(2, 6); yield 1 / 0", "raised ZeroDivisionError.* at item 2"),
        ("yield {'y': torch.ones(2, 6)}", "item 1 of .* x must be a tensor"),
        ("return torch.ones(2, 6)", "returned a Tensor; yield"),
        ("return []", "gives no example"),
    ],
)
def test_a_bad_function_is_named(subject, body, message):
    model = subject("Classifier")
    with pytest.raises(ModelError, match=message):
        model.examples(model.function(f"def data(): {body}", "data"))


@pytest.mark.parametrize("name", ["Classifier", "Running"])
def test_without_data_the_example_inputs_are_varied(subject, name):
    examples = subject(name).examples()
    assert (examples.is_real, len(examples.calibration), len(examples.held_out)) == (False, 32, 16)
    calls = [*examples.calibration, *examples.held_out]
    assert len({call.inputs[0].tobytes() for call in calls}) == 48
