import random
import shutil

import pytest

from tunemill.kernels.tasks import Task


def planned(plan):
    return [task_id for batch in plan.batches for task_id in batch.task_ids]


def task_costing(flops):
    fields = {"name": "t", "family": "product", "bytes": 1, "variants": ("plain",), "kernel": {}}
    return Task(id=f"t{flops}", flops=flops, **fields)


def test_a_shared_task_is_planned_once_and_a_batch_of_one_is_a_job_per_task(results, product):
    shared, own = product(), product(depth=32)
    models = {"a": [shared], "b": [shared, own]}
    (batch,) = results.plan(models).batches
    assert batch.task_ids == [shared.id, own.id]
    assert batch.tasks[0].calls == {"a": 1, "b": 1}
    batches = results.plan(models, tasks_per_job=1).batches
    assert [each.task_ids for each in batches] == [[shared.id], [own.id]]
    assert batches[0].id != batches[1].id


def test_zero_trials_plan_nothing(results, product):
    assert results.plan({"net": [product()]}, trials=0).batches == ()


def test_a_new_model_plans_only_what_is_not_tuned(results, product, write_search):
    old, new = product(), product(depth=32)
    write_search(results, old, [5.0], stop="trials")
    assert planned(results.plan({"a": [old], "b": [old, new]})) == [new.id]


@pytest.mark.parametrize(
    ("change", "adds"),
    [
        ({}, False),
        ({"trials": 9}, False),
        ({"minutes": 1}, False),
        ({"seed": 3, "repeat": 9}, False),
        ({"trials": 11}, True),
        ({"trials_per_task": 5}, True),
        ({"minutes": 3}, True),
        ({"minutes": None}, True),
    ],
)
def test_only_a_larger_budget_plans_more(results, product, write_search, change, adds):
    limits = {"trials": 10, "trials_per_task": 4, "minutes": 2}
    write_search(results, product(), [5.0, 4.0], **limits)
    assert bool(results.plan({"net": [product()]}, **limits | change).batches) == adds


def test_a_shared_task_s_time_is_split_between_its_models(results, product, write_search):
    shared, new = product(), product(depth=32)
    write_search(results, shared, [1.0, 2.0, 3.0, 4.0], minutes=1)
    (batch,) = results.plan({"a": [shared], "b": [shared, new]}, minutes=1).batches
    assert batch.allowances["b"].seconds == pytest.approx(60 - 4 / 2)


def test_the_database_rebuilds_journals_and_results(results, product, write_search):
    task = product()
    write_search(results, task, [5.0, 4.0])
    results.merge()
    before = results.journal(task).history
    shutil.rmtree(results.folder)
    assert results.plan({"net": [task]}).batches == ()
    assert results.journal(task).history == before
    assert results.journal(task).result_path.exists()


def test_another_machine_s_trials_do_not_count(results, product, write_search):
    task = product()
    write_search(results, task, [5.0])
    results.merge()
    results.target = results.target.model_copy(update={"processor": "another"})
    assert planned(results.plan({"net": [task]})) == [task.id]


@pytest.mark.parametrize("seed", range(20))
def test_jobs_share_out_exactly_a_model_s_budget(results, seed):
    draw = random.Random(seed)
    tasks = [task_costing(flops) for flops in draw.sample(range(10**9), draw.randint(1, 12))]
    trials, per_task = draw.randint(1, 200), draw.randint(1, 30)
    settings = {"trials": trials, "trials_per_task": per_task, "tasks_per_job": draw.randint(1, 5)}
    batches = results.plan({"net": tasks}, minutes=2, **settings).batches
    allowances = [batch.allowances["net"] for batch in batches]
    assert sum(each.trials for each in allowances) == min(trials, per_task * len(tasks))
    assert sum(each.seconds for each in allowances) == pytest.approx(120)


def test_the_costlier_task_gets_the_larger_share(results):
    tasks = [task_costing(10**9), task_costing(9 * 10**9)]
    batches = results.plan({"net": tasks}, trials=50, tasks_per_job=1).batches
    assert [batch.allowances["net"].trials for batch in batches] == [5, 45]


def test_a_model_that_fits_a_job_is_not_cut(results):
    models = {
        name: [task_costing(base + n) for n in range(3)] for name, base in (("a", 1), ("b", 9))
    }
    batches = results.plan(models, tasks_per_job=4).batches
    assert [list(batch.allowances) for batch in batches] == [["a"], ["b"]]


def test_a_cheap_job_gets_time_to_start(results):
    tasks = [task_costing(1), task_costing(10**12)]
    batches = results.plan({"net": tasks}, minutes=1, tasks_per_job=1).batches
    seconds = [batch.allowances["net"].seconds for batch in batches]
    assert seconds == pytest.approx([4, 56], abs=0.01)


def test_a_search_that_broke_off_is_planned_again(results, product, write_search):
    write_search(results, product(), [5.0], stop="failed")
    assert planned(results.plan({"net": [product()]})) == [product().id]
