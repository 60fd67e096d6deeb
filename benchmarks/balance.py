"""How evenly the default schedules share each model's work among many threads.

It counts on the scheduled loops, and builds and times nothing. docs/kernels.md has the method.
"""

import operator
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import typer
import yaml
from tvm import ir, s_tir, tirx

from tunemill.arithmetic.formula import Capture, is_branch, operator_of
from tunemill.backends.cpu.passes.threads import THREADS
from tunemill.backends.cpu.passes.words import recognize_instructions
from tunemill.backends.spaces import design_space, kernel_of, task_of
from tunemill.config.target import TargetConfig
from tunemill.extract.calibration import Calibration, LayerChoice, Scales
from tunemill.extract.stage import FusedGraph, fused_graph
from tunemill.importer.segments import tvm_segments
from tunemill.kernels.kernel import Kernel, Precision
from tunemill.paths import Layout
from tunemill.report.terminal import print_table
from tunemill.support.rewriting import STATIC, find
from tunemill.targets.resolve import resolve_target
from tunemill.targets.target import Target

SETTINGS = Path(__file__).with_name("bench.yaml")
PER_CYCLE = 2
"""Vector operations, and loads. A store takes a whole cycle."""
LATENCY = 4
"""The least cycles for one step of a reduction."""
POLYNOMIALS = dict.fromkeys(("tirx.exp", "tirx.erf", "tirx.tanh", "tirx.sigmoid"), 12)
"""The operations in one call."""
OPERATORS = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.FloorDiv: operator.floordiv,
    tirx.FloorMod: operator.mod,
    tirx.Min: np.minimum,
    tirx.Max: np.maximum,
    tirx.LT: operator.lt,
    tirx.LE: operator.le,
    tirx.GT: operator.gt,
    tirx.GE: operator.ge,
    tirx.EQ: operator.eq,
    tirx.And: operator.and_,
    tirx.Or: operator.or_,
}


@dataclass(frozen=True)
class Cost:
    """Of one call of a kernel, in cycles."""

    variant: str
    work: float
    """Of all threads together."""
    span: float
    """Its serial parts, and the busiest thread of each parallel loop."""
    serial: float
    jobs: tuple[int, ...]
    """Of each parallel loop."""


def blocks(
    stmt: tirx.Stmt, loops: tuple[tirx.For, ...] = ()
) -> Iterator[tuple[s_tir.SBlockRealize, tuple[tirx.For, ...]]]:
    """The innermost blocks, each with the loops around it."""
    if isinstance(stmt, tirx.For):
        yield from blocks(stmt.body, (*loops, stmt))
    elif isinstance(stmt, tirx.SeqStmt):
        for each in stmt.seq:
            yield from blocks(each, loops)
    elif not isinstance(stmt, s_tir.SBlockRealize):
        raise NotImplementedError(f"cannot count the work of a {type(stmt).__name__}")
    elif isinstance(stmt.block.body, tirx.For) or find(stmt.block.body, s_tir.SBlock):
        yield from blocks(stmt.block.body, loops)
    else:
        yield stmt, loops


def evaluate(index: tirx.Expr, values: Mapping[tirx.Var, np.ndarray]) -> np.ndarray:
    if isinstance(index, tirx.IntImm):
        return np.asarray(index.value)
    if isinstance(index, tirx.Var):
        return values[index]
    if isinstance(index, tirx.Cast):
        return evaluate(index.value, values)
    return OPERATORS[type(index)](evaluate(index.a, values), evaluate(index.b, values))


def instructions(value: tirx.Expr, capture: Capture) -> tuple[int, list[ir.TensorLoad]]:
    """The operations on data, and the loads. A choice by position costs its dearer side."""
    value = capture.resolved(value)
    if isinstance(value, ir.TensorLoad):
        return 0, [value]
    if capture.is_arithmetic(value):
        formula, inputs = capture.formula(value)
        count = sum(POLYNOMIALS.get(each.kind, 1) for each in formula if each.args)
        sums = (each.args for each in formula if each.kind == "Add")
        count -= sum(any(formula[arg].kind == "Mul" for arg in args) for args in sums)  # FMA
        parts = [instructions(each, capture) for each in inputs]
        return count + sum(n for n, _ in parts), [load for _, loads in parts for load in loads]
    if isinstance(value, tirx.Select) or is_branch(value):
        sides = (
            list(value.args)[1:] if operator_of(value) else (value.true_value, value.false_value)
        )
        return max((instructions(side, capture) for side in sides), key=lambda x: x[0] + len(x[1]))
    loads = find(value, ir.TensorLoad)
    return int(bool(loads)), loads


def block_cycles(realize: s_tir.SBlockRealize, loops: Sequence[tirx.For]) -> np.ndarray:
    """For each job. A tile, which is the unrolled and vectorized loops, is charged as a whole."""
    block, capture = realize.block, Capture()
    bindings = list(zip(block.iter_vars, realize.iter_values, strict=True))
    sources = {var.var: set(find(value, tirx.Var)) for var, value in bindings}
    reduced = [var.var for var in block.iter_vars if var.iter_type == tirx.IterVar.CommReduce]
    steps = {source for var in reduced for source in sources[var]}
    first = len(loops)
    while first and loops[first - 1].kind in STATIC and loops[first - 1].loop_var not in steps:
        first -= 1

    tested = set(find(realize.predicate, tirx.Var))
    job = [loop for loop in loops[:first] if loop.kind == tirx.ForKind.PARALLEL]
    others = [loop for loop in loops[:first] if loop not in job]
    outer, tile = job + [loop for loop in others if loop.loop_var in tested], loops[first:]
    shape = [int(loop.extent) for loop in (*outer, *tile)]
    grid = zip((*outer, *tile), np.indices(shape, sparse=True), strict=True)
    values = {loop.loop_var: int(loop.min) + index for loop, index in grid}
    runs = np.broadcast_to(evaluate(realize.predicate, values).astype(bool), shape)

    def vectors(changing: set[tirx.Var]) -> np.ndarray:
        """In each tile, of what changes with these loops. A partial vector counts as a whole."""
        axes = dict(enumerate(tile, len(outer)))
        same = [
            axis
            for axis, loop in axes.items()
            if loop.kind == tirx.ForKind.VECTORIZED or loop.loop_var not in changing
        ]
        return runs.any(tuple(same), keepdims=True).sum(tuple(axes))

    stores, statements = find(block.body, tirx.BufferStore), vectors(set(values))
    operations, loads = 0, np.zeros(())
    for store in stores:
        count, read = instructions(store.value, capture)
        operations += count
        for load in (each for each in read if not each.source.same_as(store.buffer)):
            used = find(load, tirx.Var)
            loads = loads + vectors({each for var in used for each in sources.get(var, ())})
    least = LATENCY * (statements > 0) if reduced else len(stores) * statements
    cycles = np.maximum(np.maximum(operations * statements, loads) / PER_CYCLE, least)
    repeats = prod(int(loop.extent) for loop in others if loop.loop_var not in tested)
    return repeats * np.reshape(cycles, (shape[0] if job else 1, -1)).sum(axis=1)


def cost_of(kernel: Kernel, target: Target, decisions: dict[str, int] | None = None) -> Cost:
    task = task_of(kernel, target)
    space = design_space(task, task.variants[0], target)
    sch = s_tir.Schedule(space.implementation.workload())
    space.apply(sch, decisions or {})
    serial, parallel = 0.0, {}
    for realize, loops in blocks(recognize_instructions()(sch.mod)["main"].body):
        cycles = block_cycles(realize, loops)
        if shared := next((each for each in loops if each.kind == tirx.ForKind.PARALLEL), None):
            parallel[shared] = parallel.get(shared, 0) + cycles
        else:
            serial += cycles.sum()
    work = span = serial
    for loop, jobs in parallel.items():
        threads = int(loop.annotations[THREADS]) if THREADS in loop.annotations else target.threads
        chunk = -(-jobs.size // threads)
        work += jobs.sum()
        span += max(jobs[start : start + chunk].sum() for start in range(0, jobs.size, chunk))
    return Cost(task.variants[0], work, span, serial, tuple(map(len, parallel.values())))


def lowest_types(fused: FusedGraph, precision: Precision) -> Calibration:
    """No schedule depends on the scales, so any will do."""
    layers, scales = {}, {}
    for layer in fused.layers:
        kind, reason = layer.options(precision)[0]
        layers[layer.name] = LayerChoice(type=kind, reason=reason, multiplications=0)
        if layer.tensor:
            ones = np.ones(layer.input.shape[0])
            scales[layer.tensor] = Scales.of(-ones, ones, 0 * ones)
    return Calibration(layers=layers, scales=scales)


def kernel_calls(imported: Path, target: Target, precision: Precision) -> Counter[Kernel]:
    calls: Counter[Kernel] = Counter()
    for segment in tvm_segments(imported):
        fused = fused_graph(segment, target)
        graph = fused.lowered(None if precision == "float32" else lowest_types(fused, precision))
        calls.update(kernel_of(graph.tasks[call.task]) for call in graph.calls)
    return calls


def balance(
    calls: Counter[Kernel], alone: Mapping[Kernel, Cost], target: Target, shown: int
) -> dict[str, object]:
    """`alone` has the costs of the schedules for one thread."""
    costs, threads = {kernel: cost_of(kernel, target) for kernel in calls}, target.threads
    span = sum(count * costs[kernel].span for kernel, count in calls.items())

    # A split that repeats work gets no credit for it, nor does a poor schedule for one thread.
    ideal = {kernel: min(alone[kernel].work, costs[kernel].work) / threads for kernel in calls}

    def lost(kernel: Kernel) -> float:
        return calls[kernel] * (costs[kernel].span - ideal[kernel]) / span

    def share(cycles: Mapping[Kernel, float]) -> str:
        return f"{sum(calls[kernel] * each for kernel, each in cycles.items()) / span:.1%}"

    rows = [
        {
            "kernel": kernel.title,
            "variant": costs[kernel].variant,
            "calls": calls[kernel],
            "jobs": costs[kernel].jobs,
            "of the span": share({kernel: costs[kernel].span}),
            "efficiency": f"{ideal[kernel] / costs[kernel].span:.0%}",
            "lost": f"{lost(kernel):.1%}",
        }
        for kernel in sorted(calls, key=lost, reverse=True)[:shown]
    ]
    if rows:
        print_table(rows, f"\nThe kernels that lose most on {threads} threads")
    return {
        "threads": threads,
        "efficiency": share(ideal),
        "busy": share({kernel: cost.work / threads for kernel, cost in costs.items()}),
        "serial": share({kernel: cost.serial for kernel, cost in costs.items()}),
        "launches": sum(count * len(costs[kernel].jobs) for kernel, count in calls.items()),
    }


def main(
    threads: Annotated[list[int] | None, typer.Option(min=1, help="Default: 16 and 64.")] = None,
    only: Annotated[list[str] | None, typer.Option(help="Keep the model of this name.")] = None,
    precision: Literal["float32", "bfloat16", "int8"] = "float32",
    target: str = "host",
    kernels: Annotated[int, typer.Option(help="List this many that lose most.")] = 0,
    results: Path = Path("results/balance"),
) -> None:
    names = [entry["name"] for entry in yaml.safe_load(SETTINGS.read_text())["models"]]
    if unknown := [name for name in only or () if name not in names]:
        sys.exit(f"balance: no model is named {unknown[0]!r}; use one of {', '.join(names)}")
    imports = {name: Layout(results).imported(name) for name in only or names}
    run = [Path(sys.executable).with_name("tunemill"), "run", *imports.values()]
    if status := subprocess.call(
        [*run, "--configfile", SETTINGS, "--config", f"results={results}"]
    ):
        raise typer.Exit(status)
    counts = (1, *(threads or (16, 64)))
    one, *many = (resolve_target(TargetConfig(target=target, threads=n)) for n in counts)
    rows = []
    for name, imported in imports.items():
        print(f"Counting {name}", flush=True)
        calls = kernel_calls(imported, one, precision)
        alone = {kernel: cost_of(kernel, one) for kernel in calls}
        rows += [{"model": name} | balance(calls, alone, each, kernels) for each in many]
    print_table(rows, f"\nDefault schedules for {one.tvm['mcpu']} in {precision}")


if __name__ == "__main__":
    typer.run(main)
