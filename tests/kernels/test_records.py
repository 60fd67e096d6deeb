"""Compile applies a tuning record, or says why it cannot."""

import pytest
import torch
from torch import nn
from tvm import s_tir
from tvm.s_tir import meta_schedule

from tunemill.backends.spaces import design_space, workload
from tunemill.compile.selection import replay
from tunemill.errors import ModelError
from tunemill.extract.stage import extract


@pytest.fixture(scope="module")
def tasks(imported, host_target, tmp_path_factory):
    folder = imported(nn.Sequential(nn.Linear(8, 24), nn.Linear(24, 40)), torch.randn(30, 8))
    lowered = tmp_path_factory.mktemp("lowered")
    return [use.task for use in extract(folder, host_target, "auto", lowered).tasks]


def recorded(task, target):
    module = workload(task, task.variants[0], target)
    sch = s_tir.Schedule(module)
    design_space(task, task.variants[0], target).apply(sch, {"rows": 1})
    return sch, meta_schedule.database.TuningRecord(
        sch.trace, meta_schedule.database.Workload(module)
    )


def test_a_record_gives_the_schedule_that_was_measured(tasks, host_target):
    sch, record = recorded(tasks[0], host_target)
    replayed = replay(tasks[0], workload(tasks[0], tasks[0].variants[0], host_target), record)
    assert replayed.script() == sch.mod.script()


def test_the_record_of_another_kernel_is_an_error(tasks, host_target):
    _, record = recorded(tasks[0], host_target)
    with pytest.raises(ModelError, match="does not fit"):
        replay(tasks[1], workload(tasks[1], tasks[1].variants[0], host_target), record)
