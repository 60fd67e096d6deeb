"""The tuner's check of bfloat16 and int8 kernels."""

import numpy as np
import pytest
import torch
import tvm
from torch import nn

from tunemill.backends.cpu.build import build_kernel
from tunemill.backends.spaces import kernel_of, workload
from tunemill.extract.stage import extract
from tunemill.importer.stage import import_module
from tunemill.timing.inputs import example_arguments
from tunemill.tune.timer import check_numbers
from tunemill.tune.workers import CandidateError


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(8, 32, 3, padding=1), nn.Conv2d(32, 32, 1)
        self.norm, self.third, self.last = nn.LayerNorm(32), nn.Linear(32, 32), nn.Linear(32, 8)

    def forward(self, image):
        x = self.norm(self.second(self.first(image).relu()).flatten(2).mT)
        return self.last(nn.functional.gelu(self.third(x)) + x)


@pytest.fixture(scope="module")
def tasks_in(tmp_path_factory, host_target, lowest_types):
    folder = tmp_path_factory.mktemp("imported")
    import_module(Layers().eval(), (torch.randn(1, 8, 9, 9),), folder, check=False)

    def tasks(precision):
        calibration = lowest_types(folder, host_target, precision)
        if precision not in (choice.type for choice in calibration.layers.values()):
            pytest.skip(f"this processor has no {precision} dot product")
        return [use.task for use in extract(folder, host_target, "auto", folder, calibration).tasks]

    return tasks


@pytest.mark.parametrize("precision", ["int8", pytest.param("bfloat16", marks=pytest.mark.slow)])
def test_every_candidate_agrees_with_the_unscheduled_kernel(results, tasks_in, precision):
    tasks = tasks_in(precision)
    results.tune({"net": tasks}, trials_per_task=1)
    assert {trial.status for task in tasks for trial in results.trials(task)} == {"ok"}


def test_an_integer_product_is_checked_exactly_over_its_whole_range(tasks_in, host_target):
    task = next(task for task in tasks_in("int8") if task.family == "convolution")
    kernel, variant = kernel_of(task), task.variants[0]
    tensors = list(map(tvm.runtime.tensor, example_arguments(task, variant, host_target, 0)))
    build_kernel(workload(task, variant, host_target), host_target)["main"](*tensors)
    image, weight, *_, out = (tensor.numpy() for tensor in tensors)
    assert np.ptp(image.view(np.uint8)) == 255
    assert weight.view(np.int8).max() == -weight.view(np.int8).min() == kernel.weight_limit
    assert len(np.unique(out)) > 200
    check_numbers(out, out, kernel)
    wrong = out.copy()
    wrong.flat[7] ^= 1
    with pytest.raises(CandidateError, match="1 of"):
        check_numbers(wrong, out, kernel)
