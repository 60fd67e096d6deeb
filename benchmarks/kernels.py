"""Single kernels against the FMA peak of a target, and the cost of launching one."""

import contextlib
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
import tvm
import typer
from torch import nn
from tvm import s_tir, te

from tunemill.backends.cpu.build import OWN_KERNEL, build_kernel
from tunemill.backends.spaces import design_space, workload
from tunemill.config.target import TargetConfig
from tunemill.extract.stage import extract
from tunemill.importer.stage import import_module
from tunemill.kernels.tasks import Task
from tunemill.report import formats
from tunemill.report.terminal import print_table
from tunemill.runtime.threads import use_threads
from tunemill.support import machine
from tunemill.support.machine_lock import quiet_machine
from tunemill.targets.resolve import resolve_target
from tunemill.targets.target import Target
from tunemill.timing.inputs import example_arguments
from tunemill.timing.peak import measure_peak

ROUNDS = 5


def main(target: str = "host") -> None:
    """TARGET must run here, as "llvm -mcpu=haswell" does on any recent x86 machine."""
    resolved = resolve_target(TargetConfig(target=target))
    machine.set_threads(resolved.threads)
    use_threads(resolved.threads)
    convolution = nn.Sequential(nn.Conv2d(128, 128, 1), nn.Conv2d(128, 128, 3, padding=1))
    tasks = [
        largest_task(nn.Linear(768, 768), torch.randn(128, 768), resolved),
        largest_task(nn.Linear(384, 1000), torch.randn(197, 384), resolved),
        largest_task(convolution, torch.randn(1, 128, 28, 28), resolved),
    ]
    with quiet_machine():
        rows = [row for task in tasks for row in against_peak(task, resolved)]
        print_table(rows, f"Default schedules for {resolved.tvm['mcpu']}, caches warm")
        for name, parallel in (("A call", False), ("A call that wakes the thread pool", True)):
            print(f"{name}: {launch_seconds(resolved, parallel) * 1e6:.2f} us")


def largest_task(model: nn.Module, example: torch.Tensor, target: Target) -> Task:
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        import_module(model.eval(), (example,), Path(), check=False)
        uses = extract(Path(), target, "auto", Path("lowered")).tasks
        return max((use.task for use in uses), key=lambda task: task.flops)


def timer(module: tvm.IRModule, arguments: list, target: Target, calls: int) -> Callable[[], float]:
    evaluate = build_kernel(module, target).time_evaluator("main", tvm.cpu(), calls, repeat=9)
    tensors = [tvm.runtime.tensor(array) for array in arguments]
    return lambda: evaluate(*tensors).median


def against_peak(task: Task, target: Target) -> list[dict[str, object]]:
    """The first variant, and the first direct one if that is another. Each round measures both
    the kernel and the peak, because a shared machine's speed drifts."""
    direct = next(variant for variant in task.variants if variant.startswith("panel"))
    rows: list[dict[str, object]] = []
    for variant in dict.fromkeys([direct, task.variants[0]]):
        sch = s_tir.Schedule(workload(task, variant, target))
        design_space(task, variant, target).apply(sch, {})
        seconds = timer(sch.mod, example_arguments(task, variant, target, 0), target, calls=5)
        rounds = [(task.flops / seconds() / 1e9, measure_peak(target)) for _ in range(ROUNDS)]
        rows.append(
            {
                "kernel": task.name,
                "variant": variant,
                "GFLOP/s": median(rate for rate, _ in rounds),
                "peak": median(peak for _, peak in rounds),
                "of peak": formats.percent(median(rate / peak for rate, peak in rounds)),
            }
        )
    return rows


def launch_seconds(target: Target, parallel: bool) -> float:
    """A kernel that writes one cache line for each thread."""
    out = te.compute((target.threads, 16), lambda i, j: tvm.tirx.const(0, "float32"), "out")
    sch = s_tir.Schedule(te.create_prim_func([out]).with_attr(OWN_KERNEL, "empty"))
    if parallel:
        sch.parallel(sch.get_loops(sch.get_sblock("out"))[0])
    return timer(sch.mod, [torch.zeros(target.threads, 16).numpy()], target, calls=2000)()


if __name__ == "__main__":
    typer.run(main)
