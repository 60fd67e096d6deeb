"""How a kernel, a number type and a processor lead to an implementation."""

import pytest
import tvm
from tvm import s_tir, te

from tunemill.backends import registry
from tunemill.backends.cpu.product import CpuProduct
from tunemill.backends.spaces import design_space, implementation_of, kernel_of, task_of, workload
from tunemill.errors import ModelError
from tunemill.kernels.access import Access
from tunemill.kernels.expression import Expression, ExpressionStep
from tunemill.kernels.generic import Generic
from tunemill.kernels.product import Product
from tunemill.kernels.variant import Variant
from tunemill.targets.target import TYPICAL_CACHES, Cache


def dense(rows, depth, columns, **fields):
    def matrix(height, width, constant):
        axes = ((), ((height, width),), ((width, 1),))
        return Access(size=height * width, dtype="float32", offset=0, axes=axes, constant=constant)

    return Product(
        shape=(1, rows, columns),
        operands=(matrix(rows, depth, False), matrix(depth, columns, True)),
        epilogue=Expression(steps=(ExpressionStep(op="result", dtype="float32"),), operands=()),
        **fields,
    )


def with_cpu(target, **changes):
    return target.model_copy(update={"cpu": target.cpu.model_copy(update=changes)})


@pytest.mark.parametrize(
    ("name", "variant"),
    [
        ("plain", Variant()),
        ("panel48", Variant(panel=48)),
        ("winograd4_panel32", Variant(winograd=4, panel=32)),
    ],
)
def test_variants_keep_their_stored_names(name, variant):
    assert (str(variant), Variant.named(name)) == (name, variant)
    assert variant.can_beat_peak == name.startswith("winograd")


def test_only_a_precision_other_than_the_default_is_part_of_the_identity():
    assert "precision" not in dense(8, 8, 8, precision="float32").identity
    ids = {dense(8, 8, 8, precision=each).task_id for each in ("float32", "bfloat16", "int8")}
    assert len(ids) == 3


def test_the_first_implementation_for_the_precision_and_the_processor_is_taken(
    host_target, monkeypatch
):
    class AnyInt8(CpuProduct):
        PRECISIONS = ("int8",)

    class VnniInt8(AnyInt8):
        def is_mine(self):
            return super().is_mine() and "avx512vnni" in self.cpu.features

    def chosen(precision, *features):
        target = with_cpu(host_target, features=features)
        task = task_of(dense(8, 8, 8, precision=precision), target)
        assert kernel_of(task).precision == precision
        return type(implementation_of(task, task.variants[0], target))

    monkeypatch.setattr(registry, "IMPLEMENTATIONS", [VnniInt8, AnyInt8, *registry.IMPLEMENTATIONS])
    assert chosen("int8", "avx512vnni") is VnniInt8
    assert chosen("int8", "avx2") is AnyInt8
    assert chosen("float32", "avx512vnni") is CpuProduct
    monkeypatch.setattr(registry, "IMPLEMENTATIONS", [AnyInt8])
    with pytest.raises(ModelError, match="no direct bfloat16 implementation of product_8x8x8"):
        chosen("bfloat16")


def test_scheduling_a_generic_kernel_changes_neither_its_id_nor_its_workload(host_target):
    function = te.create_prim_func([te.compute((4, 64), lambda i, j: i + j, "out")])
    task = task_of(Generic(name="sum", operands=(), source=tvm.ir.save_json(function)), host_target)
    space = design_space(task, "plain", host_target)
    before = space.implementation.workload().script()
    sch = s_tir.Schedule(space.implementation.workload())
    space.apply(sch, {})
    assert space.implementation.workload().script() == before != sch.mod.script()
    assert space.implementation.kernel.task_id == task.id


def test_other_caches_change_the_knobs_but_not_what_a_record_means(host_target):
    typical = with_cpu(host_target, caches=TYPICAL_CACHES)
    small = with_cpu(
        typical, caches=(Cache(bytes=16 << 10, cores=1), Cache(bytes=1 << 20, cores=8))
    )
    task = task_of(dense(256, 2048, 2048), typical)
    variant = task.variants[0]
    spaces = [design_space(task, variant, target) for target in (typical, small)]
    for knob in ("slice", "blocks"):
        assert spaces[0].knobs[knob] != spaces[1].knobs[knob]

    recorded = s_tir.Schedule(workload(task, variant, typical))
    spaces[0].apply(recorded, {"slice": 1, "blocks": 1})
    replayed = s_tir.Schedule(workload(task, variant, small))
    s_tir.Trace.apply_json_to_schedule(recorded.trace.as_json(), replayed)
    assert replayed.mod.script() == recorded.mod.script()
