import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tvm
from tvm import relax, te
from typer.testing import CliRunner

from tunemill.benchmark.kernels.alone import Evaluator, example_values
from tunemill.bundle.files import MANIFEST_FILE, MODEL_LIBRARY
from tunemill.bundle.kernels import KERNELS_FILE, KernelList
from tunemill.cli import app
from tunemill.compile.stage import extract_and_compile
from tunemill.errors import TunemillError
from tunemill.paths import PROJECT
from tunemill.profiling.symbolic import kernels_at
from tunemill.profiling.table import time_kernels

QUICK = Evaluator(number=1, repeat=2, min_repeat_ms=0)


def kernels_command(*arguments):
    result = CliRunner().invoke(app, ["kernels", *map(str, arguments)], catch_exceptions=False)
    return result.stdout


def scaled_rows():
    """out[i] = table[index[i]] * scale, for a table with any number of rows."""
    table = te.placeholder((te.var("rows", "int64"), 8), name="table")
    index = te.placeholder((40,), "int64", name="index")
    scale = te.var("scale", "float32")
    out = te.compute((40, 8), lambda i, j: table[index[i], j] * scale, name="out")
    return te.create_prim_func([table, index, scale, out])


def two_layers():
    """A product with a symbolic length, twice, and then a kernel that takes it as a scalar."""
    x = relax.Var("x", relax.TensorType((tvm.tirx.Var("seq", "int64"), 16), "float32"))
    weight = relax.Var("weight", relax.TensorType((16, 16), "float32"))
    builder = relax.BlockBuilder()
    with builder.function("main", [x, weight]):
        with builder.dataflow():
            y = builder.emit(relax.op.matmul(relax.op.matmul(x, weight), weight))
            out = builder.emit_output(relax.op.exp(relax.op.concat([y, y])))
        builder.emit_func_output(out)
    return builder.get()


def test_a_bundles_table_names_shapes_and_modules(built):
    rows = json.loads(kernels_command(built.bundle, "--json", "--sort", "time_us:asc"))

    compiled = KernelList.read(built.bundle / KERNELS_FILE).kernels
    assert sorted(row["name"] for row in rows) == sorted(kernel.name for kernel in compiled)
    assert [row["time_us"] for row in rows] == sorted(row["time_us"] for row in rows)
    assert sum(row["share"] for row in rows) == pytest.approx(1)
    assert {"conv", "head", "words"} <= {module for row in rows for module in row["modules"]}
    assert any("int64[1,5]" in row["arguments"] for row in rows)


def test_options_for_the_evaluator_time_each_kernel_alone(built):
    printed = kernels_command(built.bundle, "--cpu-flush", "--repeat", 2, "--samples", 2)
    assert printed.count("Kernels timed alone") == 2


def without_native_library(bundle, folder):
    """As bundles were before they had one."""
    shutil.copytree(bundle, folder, ignore=shutil.ignore_patterns(MODEL_LIBRARY))
    manifest = json.loads((folder / MANIFEST_FILE).read_text())
    del manifest["checksums"][MODEL_LIBRARY]
    (folder / MANIFEST_FILE).write_text(json.dumps(manifest))
    return folder


def test_only_a_vms_compiled_executor_keeps_kernels_from_being_timed_in_the_model(built, tmp_path):
    compiled = tmp_path / "compiled"
    extract_and_compile(built.imported, built.target, None, "auto", compiled, executor="compiled")
    in_model = {
        compiled: True,
        without_native_library(built.bundle, tmp_path / "old bytecode"): True,
        without_native_library(compiled, tmp_path / "old compiled"): False,
    }
    for bundle, expected in in_model.items():
        [table] = time_kernels(bundle)
        assert table.in_model == expected, bundle.name
        assert len(table.rows) == len(KernelList.read(bundle / KERNELS_FILE).kernels)


def test_scripts_run_without_tunemill(built, tmp_path):
    kernels_command(built.bundle, "--number", 1, "--repeat", 1, "--scripts", tmp_path)
    scripts = sorted(tmp_path.glob("*.py"))
    assert len(scripts) == len(KernelList.read(built.bundle / KERNELS_FILE).kernels)

    run_all = """
import runpy, sys
sys.modules["tunemill"] = sys.modules["torch"] = None
for script in sys.argv[1:]:
    for sys.argv in ([script], [script, "--scheduled"]):
        runpy.run_path(script, run_name="__main__")
"""
    printed = subprocess.check_output([sys.executable, "-c", run_all, *scripts], text=True)
    assert len(re.findall(r": \d+\.\d+ us", printed)) == 2 * len(scripts)


def test_a_relax_module_is_sampled_by_the_users_function(built):
    tables = time_kernels(
        two_layers(),
        target=built.target,
        evaluator=QUICK,
        samples=2,
        sampler=lambda name, sample: 3 + 10 * sample,
    )
    assert [table.dims for table in tables] == [{"seq": 3}, {"seq": 13}]
    rows = {row.name: row for row in tables[1].rows}
    product = rows["matmul"]
    assert (product.weight, product.arguments[0]) == (2, "float32[13,16]")
    assert product.gflops * product.time_us * 1000 == pytest.approx(2 * 13 * 16 * 16)
    assert rows["tir_exp"].arguments == ("float32[26,16]", "13", "float32[26,16]")


def test_a_flushed_kernel_may_have_scalar_arguments():
    flushed = Evaluator(repeat=1, cpu_flush=True)
    [table] = time_kernels(two_layers(), target="llvm", evaluator=flushed, dims={"seq": 3})
    assert ("float32[6,16]", "float32[6,16]") in [row.arguments for row in table.rows]
    [table] = time_kernels(scaled_rows(), evaluator=flushed, scalars={"scale": 0.5})
    assert len(table.rows[0].arguments) == 3
    with pytest.raises(TunemillError, match="did you mean 'scale'"):
        time_kernels(scaled_rows(), scalars={"scal": 0.5})


def test_kernels_are_counted_through_calls_between_relax_functions():
    builder = relax.BlockBuilder()
    inner, x = (
        relax.Var("x", relax.TensorType((tvm.tirx.Var(name, "int64"), 4), "float32"))
        for name in ("rows", "seq")
    )
    with builder.function("layer", [inner]):
        layer = builder.emit_func_output(builder.emit(relax.op.exp(inner)))
    with builder.function("main", [x]):
        builder.emit_func_output(builder.emit(layer(builder.emit(layer(x)))))
    [kernel] = kernels_at(builder.get(), {"seq": 5}, {})
    assert (kernel.facts.calls, kernel.arguments[0].shape) == (2, (5, 4))

    only = tvm.IRModule({"forward": two_layers()["main"], "unused": scaled_rows()})
    assert len(kernels_at(only, {"seq": 5}, {})) == 3


def test_a_saved_primfunc_takes_a_shape_or_a_dim(tmp_path):
    saved = tmp_path / "kernel.json"
    saved.write_text(tvm.ir.save_json(scaled_rows()))
    for option in (["--shape", "table=5x8"], ["--dim", "rows=5"]):
        [row] = json.loads(kernels_command(saved, *option, "--repeat", 1, "--json"))
        assert row["dims"] == {"rows": 5}
        assert row["arguments"] == ["float32[5,8]", "int64[40]", "1.0", "float32[40,8]"]


def test_made_up_indices_stay_in_range_and_divisors_are_not_zero():
    [lookup] = kernels_at(scaled_rows(), {"rows": 3}, {"scale": 0.5})
    _, index, scale, _ = example_values(lookup)
    assert (set(index.tolist()), scale) == ({0, 1, 2}, 0.5)

    left, right = (te.placeholder((64,), "int32", name=name) for name in ("left", "right"))
    quotient = te.compute((64,), lambda i: left[i] // right[i])
    [division] = kernels_at(te.create_prim_func([left, right, quotient]), {}, {})
    assert np.all(example_values(division)[1] != 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--dim", "seq=7"], "no symbolic dimension 'seq'; every shape is static"),
        (["--dim", "seq"], "write --dim seq=128"),
        (["--shape", "ids=1x6"], r"cannot be \(1, 6\); its shape is 1x5"),
        (["--scalar", "scale=2"], "no scalar 'scale'; only a PrimFunc"),
        (["--sort", "gflop"], "did you mean 'gflops'"),
        (["--rpc", "board"], "write --rpc 127.0.0.1:9190/board"),
        (["--target", "llvm -mcpu=haswel"], "did you mean 'haswell'"),
    ],
)
def test_wrong_options_get_one_line(built, arguments, message):
    with pytest.raises(TunemillError, match=message):
        kernels_command(built.bundle, *arguments)


def test_what_is_no_bundle_is_refused(built):
    with pytest.raises(TunemillError, match="is not a bundle"):
        kernels_command(built.root)
    with pytest.raises(TunemillError, match="is not a saved TVM module"):
        kernels_command(built.bundle / KERNELS_FILE)


def test_the_manuals_example(capsys):
    [example] = re.findall(
        r"```python\n(.*?)```", (PROJECT / "docs/profiling.md").read_text(), re.S
    )
    exec(example, {})
    assert re.findall(r"'rows': (\d+)", capsys.readouterr().out) == ["16", "32", "64"]
