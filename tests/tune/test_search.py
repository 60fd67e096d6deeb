import math
import multiprocessing
import os
import random
import shutil
import signal
import time
from datetime import UTC, datetime

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import te, tirx
from tvm.s_tir import Schedule
from tvm.s_tir import meta_schedule as ms

from tunemill.backends import spaces
from tunemill.backends.cpu import build
from tunemill.config.target import TargetConfig
from tunemill.config.tuning import TuningConfig
from tunemill.database.database import Database
from tunemill.database.merge import merge_in
from tunemill.errors import ModelError, TunemillError
from tunemill.kernels.product import Product
from tunemill.targets.resolve import resolve_target
from tunemill.targets.tvm_target import tvm_target
from tunemill.timing.peak import measure_peak
from tunemill.tune.builder import Builder
from tunemill.tune.contexts import Shared
from tunemill.tune.results import TaskResult, result_path
from tunemill.tune.variant import VariantSearch
from tunemill.tune.workers import Worker


def choices(trials):
    return [(trial.variant, *trial.knobs.values()) for trial in trials]


def first_variant_only(task):
    return task.model_copy(update={"variants": task.variants[:1]})


def shared_for(site, **settings):
    return Shared(site.target, TuningConfig(**settings), Database(site.database), cores=1)


def proposals(site, task, count, **settings):
    shared = shared_for(site, **settings)
    search = VariantSearch(task, task.variants[0], site.journal(task), list, shared)
    return [search.propose() for _ in range(count)]


def test_the_winner_is_a_metaschedule_record_that_computes_the_product(site, product, capfd):
    task = product()
    site.tune({"net": [task]}, trials_per_task=5, repeat=2)

    trials = site.trials(task)
    assert [trial.status for trial in trials] == ["ok"] * 5
    assert [trial.variant for trial in trials[: len(task.variants)]] == list(task.variants)
    assert "tuning net: 5 trials" in capfd.readouterr().err
    result = TaskResult.read(result_path(site.folder, site.target, task.id))
    assert (result.trials, result.stop) == (5, "trials_per_task")
    assert result.latency_us <= result.default_us

    winner = Database(site.database).best(task, site.target)
    schedule = Schedule(spaces.workload(task, winner.variant, site.target))
    winner.record.trace.apply_to_schedule(schedule, remove_postproc=False)
    left, right = np.random.default_rng(1).random((2, 64 * 16), np.float32)
    left = left[: 24 * 16]
    packed = spaces.kernel_of(task).pack(winner.variant, 1, right)
    arguments = [tvm.runtime.tensor(each) for each in (left, packed, np.zeros((1, 24, 64), "f"))]
    build.build_kernel(schedule.mod, site.target)["main"](*arguments)
    expected = left.reshape(24, 16) @ right.reshape(16, 64)
    np.testing.assert_allclose(arguments[2].numpy()[0], expected, rtol=1e-5)

    stock = ms.database.JSONDatabase(work_dir=str(site.database), allow_missing=False)
    assert len(stock) == 5
    module = spaces.workload(task, winner.variant, site.target)
    assert stock.query_schedule(module, tvm_target(site.target), "main") is not None


def test_budgets_add_to_earlier_trials_even_when_only_the_database_is_left(site, product):
    task = product()
    models = {"net": [task]}
    site.tune(models, trials_per_task=2)
    first = site.trials(task)
    assert site.plan(models, trials_per_task=1).batches == ()

    shutil.rmtree(site.folder)
    site.tune(models, trials_per_task=4)
    trials = site.trials(task)
    assert trials[:2] == first
    assert len(set(choices(trials))) == len({trial.code for trial in trials}) == 4


def test_a_small_space_is_exhausted_and_then_never_planned_again(site, product):
    task = product(rows=2, columns=4)
    space = spaces.design_space(task, task.variants[0], site.target)
    site.tune({"net": [task]}, trials_per_task=500)
    assert 1 <= len(site.trials(task)) <= math.prod(map(len, space.knobs.values()))
    assert site.verdict(task).stop == "exhausted"
    assert site.plan({"net": [task]}, trials_per_task=5000).batches == ()


def test_a_model_s_trials_go_to_its_costliest_tasks_first(site, product):
    small, middle, large = product(), product(depth=256), product(rows=256, depth=512)
    site.tune({"net": [small, middle, large]}, trials=2)
    assert [len(site.trials(task)) for task in (small, middle, large)] == [0, 1, 1]
    assert Database(site.database).best(small, site.target) is None
    assert site.plan({"net": [small, middle, large]}, trials=2).batches == ()


def test_minutes_end_a_search_and_a_rerun_adds_nothing(site, product):
    task = product(rows=200, columns=128)
    settings = {"minutes": 0.04, "trials_per_task": 1000}
    site.tune({"net": [task]}, **settings)
    assert site.journal(task).history.searches[-1].stop in ("minutes", "near_peak")
    assert site.plan({"net": [task]}, **settings).batches == ()
    assert site.plan({"net": [task]}, **settings | {"minutes": 1}).batches


@pytest.mark.parametrize("strategy", ["evolutionary", "replay-trace", "replay-func"])
def test_tvm_s_strategies_search_our_spaces(site, product, strategy):
    task = first_variant_only(product())
    site.tune({"net": [task]}, trials_per_task=3, strategy=strategy)

    space = spaces.design_space(task, task.variants[0], site.target)
    trials = site.trials(task)
    assert len(set(choices(trials))) == 3
    for trial in trials:
        assert trial.status == "ok"
        schedule = Schedule(spaces.workload(task, trial.variant, site.target))
        texts = {name: list(map(str, values)) for name, values in space.knobs.items()}
        space.apply(schedule, {name: texts[name].index(trial.knobs[name]) for name in texts})
        assert f"{tvm_ffi.structural_hash(schedule.mod):x}" == trial.code
    assert Database(site.database).best(task, site.target) is not None


def test_the_seed_and_the_strategy_decide_the_candidates(site, product):
    def knobs(**settings):
        return [each.knobs for each in proposals(site, product(rows=200), 5, **settings)]

    assert knobs(seed=1) == knobs(seed=1)
    assert knobs(seed=1) != knobs(seed=2)
    assert knobs(seed=1) != knobs(seed=1, strategy="replay-func")


@pytest.mark.parametrize("adaptive", [True, False])
def test_adaptive_training_reaches_the_cost_model(site, adaptive):
    assert shared_for(site, adaptive_training=adaptive).cost_model.adaptive_training is adaptive


def test_what_won_in_a_similar_task_is_tried_right_after_the_default(new_site, product):
    theirs, ours = new_site("theirs", processor="another"), new_site("ours")
    similar, task = (first_variant_only(product(200, depth)) for depth in (16, 32))
    theirs.tune({"net": [similar]}, trials_per_task=2)
    journal = theirs.journal(similar)
    hinted = theirs.trials(similar)[1]
    update = {"winner": hinted, "finalists": {hinted.id: 1e-3}, "finished_at": datetime.now(UTC)}
    journal.add_search(journal.history.searches[0].model_copy(update=update))
    theirs.merge()

    merge_in(ours.database, [theirs.database])
    ours.tune({"net": [task]}, trials_per_task=2, seed=5)
    assert ours.trials(task)[1].knobs == hinted.knobs


def test_stock_search_resumes_and_starts_from_a_plain_database(new_site, stock_task):
    first, second = new_site("first"), new_site("second")
    first.tune({"net": [stock_task]}, trials_per_task=1, space="stock")
    first.tune({"net": [stock_task]}, trials_per_task=3, space="stock")
    assert [trial.status for trial in first.trials(stock_task)] == ["ok"] * 3
    assert Database(first.database).best(stock_task, first.target) is not None

    (first.database / "manifest.json").unlink()
    merge_in(second.database, [first.database])
    assert Database(second.database).best(stock_task, second.target) is None
    second.tune({"net": [stock_task]}, trials_per_task=1, space="stock", seed=9)
    fastest = min(first.trials(stock_task), key=lambda trial: trial.latency_us)
    assert second.trials(stock_task)[0].code == fastest.code


def test_repeat_sets_the_samples_and_cpu_flush_still_times(site, product):
    task = product()
    site.tune({"net": [task]}, trials_per_task=1, repeat=3, cpu_flush=True)
    (trial,) = site.trials(task)
    assert trial.status == "ok"
    assert len(site.samples(task, trial)) == 3


@pytest.fixture
def plant(monkeypatch):
    """Replaces chosen builds, by their order, with kernels that call a C function instead."""
    real_build, real_build_kernel = Builder.build, build.build_kernel

    def calling(function, module, target):
        *inputs, output = (
            te.placeholder(buffer.shape, str(buffer.dtype)) for buffer in module["main"].params
        )
        call = te.extern(output.shape, inputs, lambda *_: tirx.call_extern("int32", function))
        kernel = te.create_prim_func([*inputs, call])
        return tirx.build(kernel, target=tvm_target(target))

    def plant(faults):
        def faulty_build(self, task_id, variant, trace, name):
            fault = faults.get(int(name.removeprefix("kernel")))
            if fault == "abort the compiler":
                os.abort()
            build.build_kernel = (
                (lambda *both: calling(fault, *both)) if fault else real_build_kernel
            )
            try:
                return real_build(self, task_id, variant, trace, name)
            finally:
                build.build_kernel = real_build_kernel

        monkeypatch.setattr(Builder, "build", faulty_build)

    return plant


def test_a_bad_candidate_is_recorded_and_costs_only_itself(site, product, plant):
    task = product()
    plant({1: "abort", 2: "getpid", 3: "abort the compiler"})
    site.tune({"net": [task]}, trials_per_task=5)
    trials = site.trials(task)
    assert [trial.status for trial in trials] == ["ok", "crash", "wrong", "crash", "ok"]
    assert "SIGABRT" in trials[1].error
    assert site.verdict(task).winner.status == "ok"
    assert not multiprocessing.active_children()


def test_a_candidate_that_hangs_is_a_timeout(site, product, plant, monkeypatch):
    task, send = product(), Worker.send

    def send_patiently(worker, timeout, method, *arguments):
        """Only the hung kernel is held to the short limit, however slow this machine is."""
        is_hung = method == "measure" and arguments[0].path.stem == "kernel1"
        send(worker, timeout if is_hung else 600, method, *arguments)

    monkeypatch.setattr(Worker, "send", send_patiently)
    plant({1: "pause"})
    site.tune({"net": [task]}, trials_per_task=3, timeout_seconds=1)
    assert [trial.status for trial in site.trials(task)] == ["ok", "timeout", "ok"]


def test_schedules_that_tvm_refuses_are_left_to_compile(site, product, monkeypatch):
    def refused(self, nest, variant, choice):
        nest.sch.compute_inline(nest.block("acc"))

    monkeypatch.setattr(Product, "schedule", refused)
    task = product()
    site.tune({"net": [task]}, trials_per_task=3)
    assert [trial.status for trial in site.trials(task)] == ["fail_build"] * 3
    assert Database(site.database).best(task, site.target) is None


def test_a_task_that_never_runs_fails_its_model_and_can_be_retried(site, product, plant):
    broken, sound = product(depth=512), product()
    models = {"broken": [broken], "sound": [sound]}
    plant({0: "abort"})
    site.tune(models, trials_per_task=1)
    assert Database(site.database).best(sound, site.target) is not None
    with pytest.raises(ModelError, match="SIGABRT") as raised:
        Database(site.database).best(broken, site.target)
    assert raised.value.status == "fail_tune"

    plant({})
    site.tune(models, trials_per_task=1)
    assert [trial.status for trial in site.trials(broken)] == ["crash", "ok"]
    assert len(site.trials(sound)) == 1
    assert Database(site.database).best(broken, site.target) is not None


@pytest.mark.parametrize("kills", [3, pytest.param(20, marks=pytest.mark.slow)])
def test_every_trial_survives_sigkill_exactly_once(site, product, kills):
    task, budget = product(rows=200), 2 * kills
    moments = random.Random(kills)
    journaled = []

    def run():
        os.setsid()
        site.tune({"net": [task]}, trials_per_task=budget)

    for _ in range(kills):
        job = multiprocessing.get_context("fork").Process(target=run)
        job.start()
        while job.is_alive() and len(site.trials(task)) == len(journaled):
            time.sleep(0.002)
        time.sleep(moments.uniform(0, 0.01))
        if job.is_alive():
            os.killpg(job.pid, signal.SIGKILL)
        job.join()
        assert site.trials(task)[: len(journaled)] == journaled
        journaled = site.trials(task)

    site.tune({"net": [task]}, trials_per_task=budget)
    trials = Database(site.database).history(task.id, site.target).ordered_trials()
    assert trials[: len(journaled)] == journaled
    assert len(trials) == len(set(choices(trials))) == budget


def test_the_peak_kernel_runs(host_target):
    assert 0 < measure_peak(host_target) < math.inf


@pytest.fixture
def gpu_site(site):
    site.target = resolve_target(TargetConfig(name="gpu", target="nvidia/geforce-rtx-3070"))
    return site


def test_cpu_flush_on_cuda_warns_and_a_missing_device_is_named(gpu_site, stock_task, caplog):
    if shutil.which("nvidia-smi"):
        pytest.skip("this machine may have a GPU")
    with pytest.raises(TunemillError, match="cuda"):
        gpu_site.tune({"net": [stock_task]}, cpu_flush=True)
    assert "cpu_flush has no effect" in caplog.text
    assert gpu_site.trials(stock_task) == []


@pytest.mark.slow
def test_cuda_candidates_come_from_tvm_s_gpu_rules(gpu_site, stock_task):
    for candidate in proposals(gpu_site, stock_task, 2):
        assert "threadIdx.x" in candidate.proposal.sch.mod.script()
