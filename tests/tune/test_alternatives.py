"""Tuning times a graph's alternatives, and compile takes the faster side."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import tunemill
from tunemill.bundle.kernels import KERNELS_FILE, KernelList
from tunemill.compile.stage import compile_bundle
from tunemill.config.tuning import TuningConfig
from tunemill.database.database import Database
from tunemill.database.prune import prune
from tunemill.extract.stage import extract
from tunemill.importer.stage import import_module
from tunemill.kernels.tasks import Alternative, PlacedCall
from tunemill.report.inputs import ReportInputs, Subject
from tunemill.report.tuning_cost import TuningCost
from tunemill.runtime.tvm_tensors import to_tvm
from tunemill.runtime.weights import arena
from tunemill.timing.kernel_timers import WeightRing
from tunemill.tune import in_model
from tunemill.tune.plan import make_plan
from tunemill.tune.stage import tune
from tunemill.tune.workers import CandidateError


def prepared(folder, target, model, x):
    imported, lowered = folder / "imported", folder / "lowered"
    import_module(model.eval(), [x], imported, check=False)
    listed = extract(imported, target, "auto", lowered)

    def compiled(results, **options):
        bundle = results.root / "bundle"
        compile_bundle(imported, lowered, target, results.database, bundle, **options)
        torch.testing.assert_close(tunemill.load(bundle)(x), model(x), rtol=1e-4, atol=1e-4)
        return KernelList.read(bundle / KERNELS_FILE).kernels

    return SimpleNamespace(listed=listed, compiled=compiled)


@pytest.fixture(scope="module")
def net(tmp_path_factory, host_target):
    model, x = (
        nn.Sequential(nn.LayerNorm(24), nn.Linear(24, 40)),
        torch.randn(32 * host_target.threads, 24),
    )
    return prepared(tmp_path_factory.mktemp("net"), host_target, model, x)


def run(results, listed, **keys):
    settings = TuningConfig(**{"trials_per_task": 1, "repeat": 1, "min_repeat_ms": 0} | keys)
    folders = results.folder, results.database
    batches = make_plan({"net": listed}, results.target, settings, *folders).batches
    for batch in batches:
        tune(batch, results.target, settings, None, *folders)
    results.merge()
    return batches


def ratio_of(results, listed):
    (alternative,) = listed.alternatives
    search = results.best_search(listed.other_tasks[0].task)
    return search.alternatives.get(alternative.key)


@pytest.mark.parametrize("keys", [{}, {"cpu_flush": True}, {"tasks_per_job": 1}])
def test_the_side_that_was_timed_faster_is_compiled(results, net, keys):
    assert len(run(results, net.listed, **keys)) == 1
    ratio, kernels = ratio_of(results, net.listed), net.compiled(results)
    assert [each.family for each in kernels] == (
        ["chained"] if ratio < 0.99 else ["rows", "product"]
    )
    assert not run(results, net.listed, **keys)


def test_a_later_measurement_overrules_and_compiles_again(results, net, monkeypatch):
    listed, families, prints = net.listed, [], set()
    for trials, ratio in enumerate([0.8, 0.995], start=1):
        monkeypatch.setattr(
            "tunemill.tune.timer.compare_in_models", lambda *_, r=ratio: {listed.alternatives[0]: r}
        )
        run(results, listed, trials_per_task=trials, least_gain=0)
        families.append([each.family for each in net.compiled(results)])
        database, target = Database(results.database), results.target
        prints.add(database.fingerprint([], target, listed.alternatives))
    assert families == [["chained"], ["rows", "product"]] and len(prints) == 2


def test_an_earlier_releases_tasks_get_no_more_trials(results, net):
    run(results, net.listed.model_copy(update={"alternatives": (), "other_tasks": ()}))
    before = [results.trials(use.task) for use in net.listed.tasks]
    assert [each.family for each in net.compiled(results)] == ["rows", "product"]
    (batch,) = run(results, net.listed)
    assert [each.task.family for each in batch.rivals] == ["rows", "product"]
    assert [results.trials(use.task) for use in net.listed.tasks] == before
    assert ratio_of(results, net.listed) > 0


def test_a_small_budget_goes_to_the_default_kernels(results, net):
    run(results, net.listed, trials=2)
    assert ratio_of(results, net.listed) is None
    assert [(each.family, each.tuned) for each in net.compiled(results)] == [
        ("rows", True),
        ("product", True),
    ]


def test_alternatives_that_share_a_call_take_turns(monkeypatch):
    clock = [0]
    monkeypatch.setattr(in_model.time, "perf_counter_ns", lambda: clock[0])

    def kernel(microseconds):
        def call(_):
            clock[0] += 1000 * microseconds

        return [in_model.Finalist(call, [to_tvm(arena(16).view(np.float32))], [], [0])]

    times = {"a": 10, "b": 30, "c": 20, "ab": 36, "bc": 55}
    first = Alternative(name="first", default=("a", "b"), other=("ab",))
    second = Alternative(name="second", default=("b", "c"), other=("bc",))
    calls = [
        PlacedCall(task="a", offsets=(0,), unless=(first.key,)),
        PlacedCall(task="b", offsets=(0,), unless=(first.key, second.key)),
        PlacedCall(task="ab", offsets=(0,), only_in=first.key),
        PlacedCall(task="c", offsets=(0,), unless=(second.key,)),
        PlacedCall(task="bc", offsets=(0,), only_in=second.key),
    ]
    winners = {task: kernel(each) for task, each in times.items()}
    ratios = in_model.compare_in_models([calls], winners, [first, second], WeightRing(64), 1)
    assert ratios == {first: pytest.approx(0.9), second: pytest.approx(1.1)}
    assert clock[0] == 1000 * (151 + 4 * (60 + 56 + 65))


def test_an_alternative_with_wrong_numbers_is_not_taken(results, net, monkeypatch):
    def check_numbers(_actual, _expected, kernel):
        if kernel.FAMILY == "chained":
            raise CandidateError("wrong", "it differs")

    faster = {net.listed.alternatives[0]: 0.5}
    monkeypatch.setattr("tunemill.tune.timer.check_numbers", check_numbers)
    monkeypatch.setattr("tunemill.tune.timer.compare_in_models", lambda *_: faster)
    run(results, net.listed.model_copy(update={"tasks": (), "alternatives": ()}))
    run(results, net.listed)
    assert [each.family for each in net.compiled(results)] == ["rows", "product"]


def test_the_report_counts_an_alternatives_gain(results, net, monkeypatch):
    listed, (alternative,) = net.listed, net.listed.alternatives
    monkeypatch.setattr("tunemill.tune.timer.compare_in_models", lambda *_: {alternative: 0.8})
    run(results, listed)
    database, (kernel,) = Database(results.database), net.compiled(results)
    histories = {("host", id): database.history(id, results.target) for id in alternative.tasks}
    subject = Subject("net", "host", "here", tasks=alternative.tasks, alternatives=(alternative,))
    tuning = TuningCost(ReportInputs(results.root, {}, [subject], histories))
    timed = SimpleNamespace(task=kernel.task, tuned=True, weighted_ms=1)
    finding = SimpleNamespace(subject=subject, kernels=[timed], verdict="slower")
    ((speedup, is_taken),) = ((each.speedup, each.is_taken) for each in tuning.decisions(finding))
    assert (speedup, is_taken, tuning.cost(finding).gain) == (1.25, True, pytest.approx(1.25))


@pytest.mark.parametrize("zeros", [None, "band", "feature", "diagonal"])
def test_strassens_method_is_compiled_only_for_dense_weights(results, tmp_path, zeros):
    torch.manual_seed(0)
    layer = nn.Linear(256, 384, bias=False).requires_grad_(False)
    layer.weight[3], layer.weight[:, 5] = 0, 0
    if zeros == "band":
        layer.weight.sub_(0.9999 * layer.weight.tril(-200))
    elif zeros == "feature":
        layer.weight[:20, 0] = 0
    elif zeros == "diagonal":
        layer.weight.diagonal().zero_()
    net = prepared(tmp_path, results.target, layer, torch.randn(48, 256))
    (task,) = (use.task for use in net.listed.tasks)
    assert "strassen" not in task.variants[0]
    results.simulate({"net": [task]}, lambda _, name, __: 100 - 4 * ("strassen" in name), trials=12)
    assert len({each.variant for each in results.trials(task) if "strassen" in each.variant}) == 2
    results.merge()
    (kernel,) = net.compiled(results)
    assert kernel.tuned and ("strassen" in kernel.variant) == (zeros is None)
    if zeros is None:
        prune(results.database, 1, other_machines=False)
        (kernel,) = net.compiled(results, excluded=TuningConfig(strassen=False).excluded_methods)
        assert "strassen" not in kernel.variant
