"""Writes the C source of a library's constant tables, whose types are in c/tables.h."""

from collections.abc import Sequence
from math import prod
from pathlib import Path

import numpy as np
import tvm

from tunemill.bundle.dimensions import Formula
from tunemill.bundle.kernels import CompiledKernel
from tunemill.bundle.program import Guard
from tunemill.bundle.routes import Capacity
from tunemill.compile.native import syntax
from tunemill.compile.native.entries import Entry
from tunemill.compile.native.plan import Base, Plan, Tensor
from tunemill.compile.native.syntax import array, struct, text
from tunemill.targets.target import Target

_CHECKSUM_WORDS = 1 << 18


def symbol_of(kernel: CompiledKernel) -> str:
    """Segments may have different kernels of one name."""
    return f"{kernel.segment}_{kernel.name}"


def tables_source(
    entries: Sequence[Entry], kernels: Sequence[CompiledKernel], target: Target, bundle: Path
) -> str:
    return _Writer(kernels, entries).source(target, bundle)


def fletcher(file: Path) -> tuple[int, int]:
    """The `Checksum` of c/tables.h. SHA-256 would take longer than all the rest of loading."""
    total = total_of_totals = 0
    with file.open("rb") as stream:
        while chunk := stream.read(4 * _CHECKSUM_WORDS):
            words = np.frombuffer(chunk + bytes(-len(chunk) % 4), "<u4")
            running = words.cumsum(dtype=np.uint64)
            total_of_totals += total * len(words) + int(running.sum())
            total += int(running[-1])
    return total % 2**64, total_of_totals % 2**64


class _Writer:
    def __init__(self, kernels: Sequence[CompiledKernel], entries: Sequence[Entry]) -> None:
        self._entries = entries
        self._plans = [plan for entry in entries for plan in entry.plans]
        self._kernels = {symbol_of(kernel): number for number, kernel in enumerate(kernels)}
        bases = dict.fromkeys(tensor.base for plan in self._plans for tensor in _tensors(plan))
        self._files = [base for base in bases if base.kind == "file"]
        self._shapes: dict[tuple[int, ...], str] = {}
        self._formulas: dict[str, int] = {}
        self._scalar_writers: dict[str, str] = {}

    def source(self, target: Target, bundle: Path) -> str:
        entries = [self._entry(entry) for entry in self._entries]
        files = [bundle / str(base.key) for base in self._files]
        ports = max(len(plan.inputs) + len(plan.outputs) for plan in self._plans)
        calls = (arguments for plan in self._plans for _, arguments in plan.calls)
        tables = struct(
            entry_count=len(entries),
            file_count=len(files),
            feature_count=len(target.features),
            threads=target.threads,
            most_bases=1 + len(files) + ports,
            most_arguments=max(map(len, calls), default=0),
            arena_bytes=max(plan.arena_bytes for plan in self._plans),
            entries=array("Entry", entries, ",\n"),
            files=array("WeightFile", map(_weight_file, files)),
            features=array("const char *", map(text, target.features)),
            kernels=array("Kernel *", self._kernels),
            evaluate="evaluate",
        )
        lines = [
            '#include "formulas.h"',
            '#include "tables.h"',
            *(f"Kernel {symbol};" for symbol in self._kernels),
            *(
                f"static const int64_t {name}[] = {struct(*sizes or [0])};"
                for sizes, name in self._shapes.items()
            ),
            *(
                f"static void {name}(const int64_t *sizes, void *const *scalars) {{\n"
                f"(void)sizes, (void)scalars;\n{body}\n}}"
                for body, name in self._scalar_writers.items()
            ),
            "static double evaluate(int formula, const int64_t *sizes) {",
            "(void)sizes;\nswitch (formula) {",
            *(f"case {number}: return {value};" for value, number in self._formulas.items()),
            "default: return 0;\n}\n}",
            f"const Bundle tables = {tables};\n",
        ]
        return "\n".join(lines)

    def _entry(self, entry: Entry) -> str:
        names, split = [each.name for each in entry.dimensions], entry.routes.split
        pairs = list(zip(entry.plans, entry.routes.capacities, strict=True))
        graphs = [self._graph(plan, capacity, names) for plan, capacity in pairs]
        ranges = [
            struct(text(each.name), each.min, "INT64_MAX" if each.name == split else each.max)
            for each in entry.dimensions
        ]
        signature = struct(
            input_count=len(entry.input_names),
            output_count=len(entry.output_names),
            dimension_count=len(names),
            inputs=array("tunemill_tensor_info", self._input_infos(entry)),
            outputs=array("tunemill_tensor_info", self._output_infos(entry)),
            dimensions=array("tunemill_dimension", ranges),
        )
        index = names.index(split) if split else -1
        return struct(
            text(entry.name), signature, index, len(graphs), array("Graph", graphs, ",\n")
        )

    def _input_infos(self, entry: Entry) -> list[str]:
        index = {axis: i for i, each in enumerate(entry.dimensions) for axis in each.axes}
        infos = []
        for position, name in enumerate(entry.input_names):
            tensor = entry.plans[0].inputs[position]
            dimensions = [index.get((position, axis), -1) for axis in range(len(tensor.shape))]
            pairs = zip(tensor.shape, dimensions, strict=True)
            shape = [size if dimension < 0 else -1 for size, dimension in pairs]
            infos.append(self._info(name, tensor.dtype, shape, dimensions))
        return infos

    def _output_infos(self, entry: Entry) -> list[str]:
        pairs = zip(entry.plans, entry.routes.capacities, strict=True)
        layouts = [_layouts(plan, capacity) for plan, capacity in pairs]
        infos = []
        for position, name in enumerate(entry.output_names):
            axes = zip(*(each[position] for each in layouts), strict=True)
            shape = [_fixed_size(axis) for axis in axes]
            dtype = entry.plans[0].outputs[position].dtype
            infos.append(self._info(name, dtype, shape, [-1] * len(shape)))
        return infos

    def _info(self, name: str, dtype: str, shape: Sequence[int], dimensions: Sequence[int]) -> str:
        facts = np.dtype(dtype).itemsize, len(shape), self._shape(shape), array("int", dimensions)
        return struct(text(name), text(dtype), *facts)

    def _graph(self, plan: Plan, capacity: Capacity, dimensions: Sequence[str]) -> str:
        calls = [
            struct(
                self._kernels[symbol_of(kernel)],
                threads,
                len(arguments),
                array("Argument", (self._argument(plan, each) for each in arguments)),
            )
            for (kernel, arguments), threads in zip(plan.calls, plan.thread_limits, strict=True)
        ]
        copies = [struct(self._address(plan, tensor), output) for tensor, output in plan.copies]
        scalars = "\n".join(
            syntax.store(f"scalars[{at}]", syntax.expression(formula, dimensions), dtype)
            for at, (formula, dtype) in enumerate(capacity.scalars)
        )
        writer = self._scalar_writers.setdefault(scalars, f"scalars{len(self._scalar_writers)}")
        layouts = [self._layout(axes, dimensions) for axes in _layouts(plan, capacity)]
        return struct(
            call_count=len(calls),
            copy_count=len(copies),
            guard_count=len(plan.guards),
            scalar_count=len(capacity.scalars),
            calls=array("Call", calls, ",\n"),
            copies=array("Copy", copies),
            guards=array("Guard", (self._guard(plan, *each) for each in plan.guards)),
            inputs=array("Port", (struct(each.bytes, each.offset) for each in plan.inputs)),
            outputs=array("Port", (struct(each.bytes, each.offset) for each in plan.outputs)),
            layouts=array("Layout", layouts),
            write_scalars=writer,
            sizes=self._shape([capacity.sizes[name] for name in dimensions]),
            is_padded=array("bool", (name in capacity.padded for name in dimensions)),
            is_sample=capacity.is_sample,
            is_parallel=plan.is_parallel,
            cost=syntax.number(capacity.cost),
        )

    def _layout(self, axes: Sequence[Sequence[Formula]], dimensions: Sequence[str]) -> str:
        split = self._entries[0].routes.split
        factors = [
            struct(axis, self._formula(formula, dimensions), formula == split)
            for axis, formulas in enumerate(axes)
            for formula in formulas
        ]
        return struct(len(factors), array("Factor", factors))

    def _formula(self, formula: Formula, dimensions: Sequence[str]) -> int:
        return self._formulas.setdefault(
            syntax.expression(formula, dimensions), len(self._formulas)
        )

    def _argument(self, plan: Plan, tensor: Tensor) -> str:
        dtype, shape = tvm.DataType(tensor.dtype), tensor.shape
        strides = [prod(shape[axis + 1 :]) for axis in range(len(shape))]
        geometry = len(shape), self._shape(shape), self._shape(strides)
        return struct(self._address(plan, tensor), int(dtype.type_code), dtype.bits, *geometry)

    def _guard(self, plan: Plan, guard: Guard, tensor: Tensor) -> str:
        dtype, size = np.dtype(tensor.dtype), guard.size or 0
        return struct(
            address=self._address(plan, tensor),
            count=prod(tensor.shape),
            item_size=dtype.itemsize,
            is_signed=dtype.kind == "i",
            forbids_zero=guard.size is None,
            low=-size if guard.from_end else 0,
            high=size - 1,
            message=text(guard.message),
        )

    def _address(self, plan: Plan, tensor: Tensor) -> str:
        kind, key = tensor.base
        if kind in ("input", "output"):
            assert isinstance(key, int)
            base = 1 + len(self._files) + key + len(plan.inputs) * (kind == "output")
        else:
            base = [Base("arena"), *self._files].index(tensor.base)
        return struct(base, tensor.offset)

    def _shape(self, sizes: Sequence[int]) -> str:
        return self._shapes.setdefault(tuple(sizes), f"sizes{len(self._shapes)}")


def _tensors(plan: Plan) -> list[Tensor]:
    arguments = [tensor for _, tensors in plan.calls for tensor in tensors]
    return [*arguments, *(each for _, each in plan.guards), *(each for each, _ in plan.copies)]


def _layouts(plan: Plan, capacity: Capacity) -> Sequence[Sequence[Sequence[Formula]]]:
    return capacity.outputs or [[(size,) for size in each.shape] for each in plan.outputs]


def _fixed_size(axis_by_graph: Sequence[Sequence[Formula]]) -> int:
    """-1 unless the axis has one size in every call."""
    sizes = {
        prod(factors) if all(isinstance(each, int) for each in factors) else -1
        for factors in axis_by_graph
    }
    return sizes.pop() if len(sizes) == 1 else -1


def _weight_file(file: Path) -> str:
    return struct(text(file.name), file.stat().st_size, struct(*(f"{x}u" for x in fletcher(file))))
