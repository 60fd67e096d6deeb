"""The metrics and the gate, on PyTorch's own answers with faults planted in them."""

import numpy as np
import pytest

from tunemill.benchmark.check import check
from tunemill.errors import ModelError
from tunemill.examples.quality import measure_quality
from tunemill.export.exported import Exported

DYNAMIC = {"seq": {"axes": {"ids": 1, "attention_mask": 1}, "min": 2, "max": 9, "samples": [5, 8]}}


def altered(model, change, output=0):
    def run(inputs):
        outputs = model.run(inputs)
        outputs[output] = change(outputs[output], *inputs).astype(outputs[output].dtype)
        return outputs

    return run


def noisy(model, level):
    return altered(model, lambda y, x, *_: y + level * np.sin(1e4 * y))


def judged(model, examples, run, exported=None, **options):
    options = {"examples": examples, "quality": model.quality, "reduced": True} | options
    return check(run, exported or model.exported, **options)


def test_cosine_is_the_mean_over_held_out_examples(subject, rows, features, tmp_path):
    model = subject("Classifier")
    examples = model.examples({"x": features[:21]})
    x = rows(examples.held_out)
    got, want = noisy(model, 0.3)([x])[0], model.run([x])[0]
    norms = np.linalg.norm(got, axis=1), np.linalg.norm(want, axis=1)
    cosine = np.mean((got * want).sum(1) / norms[0] / norms[1])

    def run(inputs):  # the same answers in a batch of any size
        return [got[[np.flatnonzero((x == row).all(1))[0] if row in x else 0 for row in inputs[0]]]]

    assert measure_quality(run, examples, "held_out", model.quality) == pytest.approx(cosine)
    verdict = judged(model, examples, run, save_to=tmp_path / "failure.safetensors")
    assert (verdict.status, verdict.quality) == ("fail_accuracy", pytest.approx(cosine))
    assert f"{verdict.quality:.6g}, below the 0.99 to keep" in verdict.reason
    assert verdict.relative_error == pytest.approx(
        np.mean(np.linalg.norm(got - want, axis=1) / norms[1])
    )
    assert (tmp_path / "failure.safetensors").exists()


def test_a_few_reversed_answers_point_to_top1(subject, rows, features):
    model = subject("Classifier")
    examples = model.examples({"x": features[:21]})
    tie = rows(examples.held_out)[0]
    reversed_once = altered(model, lambda y, x: np.where((x == tie).all(1)[:, None], -y, y))
    assert "set quality.metric to top1" in judged(model, examples, reversed_once).reason
    assert "top1" not in judged(model, examples, altered(model, lambda y, x: -y)).reason


def test_only_a_reduced_runner_may_round(subject):
    model = subject("Classifier")
    examples, run = model.examples(), noisy(model, 0.02)
    assert judged(model, examples, run).status == "pass"
    assert judged(model, examples, run, reduced=False).status == "fail_accuracy"
    exact = judged(model, examples, model.run, reduced=False)
    assert (exact.status, exact.quality) == ("pass", 1)


@pytest.mark.parametrize(
    ("output", "change", "reason"),
    [
        (0, lambda y, x: y * 1.5, "1.5 times as large"),
        (0, lambda y, x: np.where(x[:, :1] > 2, np.nan, y), "where it is NaN"),
        (0, lambda y, x: y[:, :4], r"is float32[4, 4]"),
        (1, lambda y, x: y * (x[:, 2:4] < 1), "share of equal values of output['ids']"),
        (2, lambda y, x: np.sign(y), "mean cosine of output['sum']"),
    ],
)
def test_a_fault_in_any_output_fails(subject, features, output, change, reason):
    model = subject("Offset")
    verdict = judged(model, model.examples({"x": features}), altered(model, change, output))
    assert verdict.status == "fail_accuracy"
    assert reason in verdict.reason


def test_a_large_constant_part_hides_nothing(subject):
    model = subject("Offset")
    examples = model.examples()
    assert judged(model, examples, noisy(model, 0.1)).status == "pass"
    verdict = judged(model, examples, altered(model, lambda y, x: np.full_like(y, 100)))
    assert (verdict.status, verdict.quality > 0.99) == ("unchecked", True)
    assert "one fixed answer would keep" in verdict.reason


@pytest.mark.parametrize(("count", "status"), [(1, "unchecked"), (2, "unchecked"), (3, "pass")])
def test_very_few_examples(subject, features, count, status):
    model = subject("Classifier")
    examples = model.examples({"x": np.tile(features[:count], (5, 1))})
    assert judged(model, examples, model.run).status == status
    assert judged(model, examples, model.run, reduced=False).status == "pass"


def test_the_float32_gate_takes_the_users_examples(subject, features):
    model = subject("Classifier")
    features[17, 0] = 7.5
    run = altered(model, lambda y, x: y + 0.01 * (x[:, :1] == 7.5))
    assert check(run, model.exported).status == "pass"
    verdict = check(run, model.exported, examples=model.examples({"x": features}))
    assert (verdict.status, "of the data" in verdict.reason) == ("fail_accuracy", True)


@pytest.mark.parametrize("labelled", [False, True])
def test_top1(subject, rows, features, labelled):
    model = subject("Classifier")

    def label(x):
        return np.where(x[:, 0] > 0.5, 0, model.run([x])[0].argmax(1))

    data = {"x": features} | ({"labels": label(features)} if labelled else {})
    examples = model.examples(data, quality="top1")
    run = altered(model, lambda y, x: np.where(x[:, 1:2] > 0.7, -y, y))
    x = rows(examples.held_out)
    got, want = run([x])[0].argmax(1), model.run([x])[0].argmax(1)
    expected = (
        (got == label(x)).sum() / (want == label(x)).sum() if labelled else (got == want).mean()
    )
    verdict = judged(model, examples, run)
    assert (verdict.status, verdict.quality) == ("fail_accuracy", pytest.approx(expected))
    assert judged(model, examples, altered(model, lambda y, x: 3 * y)).status == "pass"


def test_labels_that_cannot_serve_are_refused(subject, features):
    model = subject("Classifier")
    wrong = model.run([features])[0].argmin(1)
    for labels, status, message in [
        (wrong, "unchecked", "gets no label right"),
        (wrong + 1, "fail_load", "labels holds 5, and the model has 5 classes"),
        (np.eye(5)[wrong], "fail_load", r"labels has shape \(5,\) for each example"),
    ]:
        with pytest.raises(ModelError, match=message) as raised:
            model.examples({"x": features, "labels": labels}, quality="top1")
        assert raised.value.status == status


def test_the_users_metric_gets_the_models_own_call_with_any_batch(subject):
    model = subject("Offset")
    code = """
    def score(model):
        x = torch.arange(42.0).reshape(7, 6)
        assert isinstance(model(x.numpy())["sum"], np.ndarray)
        return -1 - (model.eval()(x=x)["sum"] - x.sum(1)).abs().mean()
    """
    examples = model.examples(quality={"metric": model.function(code, "score"), "keep": 0.9})
    assert examples.info.scores.float32 == -1
    for offset, status in [(0.0625, "pass"), (0.25, "fail_accuracy")]:
        run = altered(model, lambda y, x, offset=offset: y + offset, 2)
        verdict = judged(model, examples, run)
        assert (verdict.status, verdict.quality) == (status, 1 - offset)
        assert measure_quality(run, examples, "calibration", model.quality) == 1 - offset
    assert "score() gives -1.25 against -1" in verdict.reason


def test_a_metric_that_cannot_fail_is_unchecked(subject):
    model = subject("Classifier")
    examples = model.examples(quality=model.function("def score(model): return 0.9", "score"))
    assert judged(model, examples, model.run).status == "unchecked"


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("0", "a score of 0"),
        ("float('nan')", "a score of nan"),
        ("None", "returned None; return one number"),
        ("model(torch.ones(3, 7))", r"score\(\) in .* x has shape \(3, 7\)"),
    ],
)
def test_a_bad_metric_is_named(subject, result, message):
    model = subject("Classifier")
    with pytest.raises(ModelError, match=message):
        model.examples(quality=model.function(f"def score(model): return {result}", "score"))


@pytest.fixture
def padded():
    ids = np.random.default_rng(0).integers(50, size=(24, 5))
    return {"ids": ids, "attention_mask": np.arange(5) < 2 + ids[:, :1] % 4, "gain": 1.0}


def test_padded_positions_are_not_scored(subject, padded):
    model = subject("Tokens")
    examples = model.examples(padded)
    outside = altered(model, lambda y, ids, mask, gain: y * mask[..., None])
    assert judged(model, examples, outside).quality == 1
    inside = altered(model, lambda y, ids, mask, gain: y * (np.arange(5) != 1)[:, None])
    assert judged(model, examples, inside).status == "fail_accuracy"


@pytest.mark.parametrize("is_real", [False, True])
def test_a_dynamic_model_is_judged_at_each_sample_and_every_other_size(subject, padded, is_real):
    model = subject("Tokens", dynamic=DYNAMIC)
    examples = model.examples(padded if is_real else None)
    for folder, length in zip(model.exported.samples, (5, 8), strict=True):
        lengths = set()
        run = altered(model, lambda y, ids, *_, seen=lengths: seen.add(ids.shape[1]) or y)
        for reduced in (False, True):
            assert judged(model, examples, run, Exported(folder), reduced=reduced).status == "pass"
        assert lengths == {length}
    assert judged(model, examples, noisy(model, 0.1)).status == "pass"
    verdict = judged(
        model, examples, altered(model, lambda y, *_: y[:, ::-1] if y.shape[1] == 7 else y)
    )
    assert (verdict.status, "at seq=7" in verdict.reason) == ("fail_accuracy", True)
