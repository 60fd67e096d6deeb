"""Single kernels in bfloat16 and int8 against NumPy, with every instruction and extreme values."""

import platform
import random
import shutil
import subprocess

import numpy as np
import pytest
import torch
import tvm
from torch.nn import functional
from tvm import s_tir

from tunemill.arithmetic.narrow import BFLOAT16
from tunemill.backends.cpu.build import build_kernel
from tunemill.backends.cpu.instructions import DOT_INSTRUCTIONS
from tunemill.backends.spaces import design_space, task_of
from tunemill.config.target import TargetConfig
from tunemill.extract import terms
from tunemill.extract.graph import KernelGraph, Node
from tunemill.extract.terms import Term
from tunemill.kernels.convolution import Convolution
from tunemill.kernels.pointwise import Pointwise
from tunemill.kernels.product import Product
from tunemill.kernels.sliding import Sliding
from tunemill.targets.resolve import resolve_target

MNEMONICS = {
    "avx512vnni": "vpdpbusd",
    "avxvnni": "vpdpbusd",
    "avx512bw": "vpmaddubsw",
    "avx2": "vpmaddubsw",
    "avx512bf16": "vdpbf16ps",
    "dotprod": "sdot",
    "bf16": "bfdot",
}
# A processor for each, whose code has no other dot product.
PROCESSORS = {
    "avx512vnni": "x86_64 cascadelake",
    "avxvnni": "x86_64 x86-64-v3 -mattr=+avxvnni",
    "avx512bw": "x86_64 skylake-avx512",
    "avx2": "x86_64 haswell",
    "avx512bf16": "x86_64 cooperlake",
    "dotprod": "aarch64 cortex-a76",
    "bf16": "aarch64 cortex-a76 -mattr=+bf16",
}
RUNNER = """
#include <stdio.h>
#include <stdlib.h>
#include <tvm/ffi/c_api.h>
int __tvm_ffi_main(void*, TVMFFIAny*, int, TVMFFIAny*);
extern void *__TVMBackendAllocWorkspace, *__TVMBackendFreeWorkspace;
#pragma weak __TVMBackendAllocWorkspace
#pragma weak __TVMBackendFreeWorkspace
void TVMFFIErrorSetRaisedFromCStrParts(const char* kind, const char** parts, int32_t n) { abort(); }
static void* allocate(int a, int b, uint64_t size, int c, int d) { return aligned_alloc(64, size); }
static int release(int a, int b, void* memory) { return 0; }
#define SHAPE(...) (int64_t[]){__VA_ARGS__}
int main(void) {
  if (&__TVMBackendAllocWorkspace) __TVMBackendAllocWorkspace = allocate, __TVMBackendFreeWorkspace = release;
  DLTensor tensors[] = {TENSORS};
  size_t sizes[] = {SIZES}, count = sizeof sizes / sizeof *sizes;
  TVMFFIAny arguments[8] = {0}, result = {0};
  for (size_t i = 0; i < count; i++) {
    tensors[i].data = aligned_alloc(64, sizes[i]);
    if (fread(tensors[i].data, 1, sizes[i], stdin) != sizes[i]) return 1;
    arguments[i] = (TVMFFIAny){.type_index = kTVMFFIDLTensorPtr, .v_ptr = tensors + i};
  }
  if (__tvm_ffi_main(0, arguments, count, &result)) return 1;
  return !fwrite(tensors[count - 1].data, sizes[count - 1], 1, stdout);
}
"""  # noqa: E501


def target_for(feature):
    machine, processor = PROCESSORS[feature].split(maxsplit=1)
    description = f"llvm -mtriple={machine}-linux-gnu -mcpu={processor}"
    return resolve_target(TargetConfig(name=feature, target=description, threads=1))


def scheduled(kernel, target, draw=None):
    task = task_of(kernel, target)
    direct = [name for name in task.variants if "winograd" not in name]
    space = design_space(task, draw.choice(direct) if draw else direct[0], target)
    sch = s_tir.Schedule(space.implementation.workload())
    space.apply(sch, {name: draw.randrange(len(x)) for name, x in space.knobs.items() if draw})
    return space.implementation, build_kernel(sch.mod, target)


def arguments_of(implementation, arrays):
    *inputs, out = implementation.function().params
    packed = map(implementation.argument, range(len(inputs)), (x.ravel() for x in arrays), inputs)
    return [*packed, np.zeros(tuple(map(int, out.shape)), str(out.dtype))]


def run_here(module, arguments):
    tensors = list(map(tvm.runtime.tensor, arguments))
    module["main"](*tensors)
    return tensors[-1].numpy()


def run_emulated(module, arguments, folder):
    import tvm_ffi.libinfo

    def described(array):
        kind = tvm.DataType(array.dtype.name)
        shape = ", ".join(map(str, array.shape))
        return (
            f"{{0, {{1, 0}}, {array.ndim}, {{{kind.type_code}, {kind.bits}, 1}}, SHAPE({shape})}}"
        )

    source = RUNNER.replace("TENSORS", ", ".join(map(described, arguments)))
    (folder / "run.c").write_text(source.replace("SIZES", str([x.nbytes for x in arguments])[1:-1]))
    module.write_to_file(str(folder / "kernel.o"))
    headers = tvm_ffi.libinfo.find_include_path(), tvm_ffi.libinfo.find_dlpack_include_path()
    command = ["aarch64-linux-gnu-gcc", "-static", "run.c", "kernel.o", "-lm", "-o", "run"]
    subprocess.run([*command, *(f"-I{each}" for each in headers)], cwd=folder, check=True)
    given = b"".join(array.tobytes() for array in arguments)
    output = subprocess.check_output(["qemu-aarch64", "-cpu", "max", folder / "run"], input=given)
    return np.frombuffer(output, arguments[-1].dtype).reshape(arguments[-1].shape)


def extreme(generator, shape, low, high, dtype):
    """Half of them at the two ends of the range."""
    return (
        generator.integers((3 * low - high) // 2, (3 * high - low) // 2, shape)
        .clip(low, high)
        .astype(dtype)
    )


def case(instruction, draw):
    """A kernel, its inputs, its answer in float64, and the error that is allowed."""
    generator, graph = np.random.default_rng(draw.randrange(999)), KernelGraph()
    is_int8, limit = instruction.precision == "int8", instruction.weight_limit
    dtypes = (instruction.activations, "int8") if is_int8 else (BFLOAT16, BFLOAT16)
    groups, columns = draw.choice([1, 1, 2]), draw.choice([1, 5, 16, 40, 67])
    channels, size = draw.choice([3, 4, 13, 32, 260]), draw.choice([0, 0, 2, 3])
    height, width = draw.randint(3, 6), draw.randint(3, 9)
    shapes = (1, height, width, groups * channels), (groups, max(size, 1) ** 2 * channels, columns)
    if is_int8:
        ends = np.iinfo(dtypes[0])
        left = extreme(generator, shapes[0], ends.min, ends.max, dtypes[0])
        weight = extreme(generator, shapes[1], -limit, limit, "int8")
        left[0, :2], left[0, -1], weight[..., 0], weight[..., -1] = (
            ends.max,
            ends.min,
            limit,
            -limit,
        )
        zero = extreme(generator, groups * channels, ends.min, ends.max, dtypes[0])
    else:
        left, weight = (generator.standard_normal(x).astype("bfloat16") for x in shapes)
        left[0, 0, :3, 0], left[0, -1, -1] = (np.inf, np.nan, 1e37), 1e-30
        zero = np.zeros(groups * channels, "bfloat16")
    image = graph.allocate(shapes[0], dtypes[0])
    operands, arrays = [image, graph.constant(weight.view(dtypes[1]))], [left, weight]
    fields = {"precision": instruction.precision, "weight_limit": limit * is_int8}
    padded = left.astype(np.float64)[0]
    if size:
        output = (height + 3 - size, width + 3 - size)
        ones = dict.fromkeys(("stride", "dilation", "before"), (1, 1))
        fields["sliding"] = Sliding(kernel=(size, size), output=output, **ones)
        operands, arrays = operands + [graph.constant(zero)] * is_int8, arrays + [zero] * is_int8
        padded = np.broadcast_to(zero.astype(np.float64), (height + 2, width + 2, len(zero))).copy()
        padded[1:-1, 1:-1] = left[0]
    else:
        operands[0] = image.reshape((height * width, groups, channels)).permute((1, 0, 2))
        fields["interleaved"] = True
    side = max(size, 1)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (side, side), (0, 1))
    rows = windows.reshape(-1, groups, channels, side * side).swapaxes(2, 3)
    rows = rows.reshape(len(rows), groups, -1)
    expected, bound = (
        np.einsum("rgk,gkc->rgc", f(rows), f(weight.astype(np.float64))) for f in (np.array, abs)
    )
    epilogue = {"epilogue": terms.result("int32" if is_int8 else "float32")}
    node = Node.of(
        Convolution if size else Product, operands, epilogue, shape=expected.shape, **fields
    )
    stored = [array.view(view.dtype) for array, view in zip(arrays, operands, strict=True)]
    return node.kernel, stored, expected, 0 if is_int8 else 1e-5 * np.nan_to_num(bound, posinf=0)


@pytest.mark.parametrize("feature", DOT_INSTRUCTIONS)
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 20))]
)
def test_each_instruction_is_used_and_sums_extreme_values_right(
    feature, seed, host_target, tmp_path
):
    draw, target = random.Random(f"{feature} {seed}"), target_for(feature)
    kernel, arrays, expected, allowed = case(DOT_INSTRUCTIONS[feature], draw)
    implementation, module = scheduled(kernel, target, draw)
    assert MNEMONICS[feature] in module.inspect_source("asm")
    arguments = arguments_of(implementation, arrays)
    if not PROCESSORS[feature].startswith(platform.machine()):
        if not all(map(shutil.which, ["qemu-aarch64", "aarch64-linux-gnu-gcc"])):
            pytest.skip("it needs Debian's qemu-user and gcc-aarch64-linux-gnu")
        actual = run_emulated(module, arguments, tmp_path)
    elif set(target.features) <= set(host_target.features):
        actual = run_here(module, arguments)
    else:
        pytest.skip(f"this processor lacks {feature}")
    assert np.isclose(actual, expected, 0, allowed, equal_nan=True).all()


def elementwise(op, dtype, values, target):
    view = KernelGraph().allocate(values.shape, "float32")
    epilogue = {"epilogue": Term(op, dtype, (terms.read(view),))}
    kernel = Node.of(Pointwise, [], epilogue, shape=values.shape).kernel
    implementation, module = scheduled(kernel, target)
    return run_here(module, arguments_of(implementation, [values]))


@pytest.mark.parametrize("with_instruction", [False, True])
def test_rounding_to_bfloat16_is_to_the_nearest_even(host_target, with_instruction):
    high = np.arange(1 << 16, dtype=np.uint32) << 16
    bits = high[:, None] | np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    values = bits.view(np.float32).ravel()[:-3]
    cpu = host_target.cpu.model_copy(update={} if with_instruction else {"features": ()})
    actual = elementwise(
        "to_bfloat16", BFLOAT16, values, host_target.model_copy(update={"cpu": cpu})
    )
    with np.errstate(invalid="ignore"):
        actual, expected = (
            x.astype(np.float32) for x in (actual.view("bfloat16"), values.astype("bfloat16"))
        )
    # The instruction takes a denormal number for zero.
    np.testing.assert_allclose(
        actual, expected, rtol=0, atol=np.finfo(np.float32).tiny * with_instruction
    )


def test_quantizing_saturates(host_target):
    values = np.float32([-np.inf, -3e9, -0.5, 0.99, 1, 254.99, 255, 256, 3e9, np.inf, np.nan])
    expected = [0, 0, 0, 0, 1, 254, 255, 255, 255, 255, 0]
    assert elementwise("saturate", "int32", values, host_target).tolist() == expected


@pytest.mark.parametrize(
    ("op", "true"),
    [
        ("rough_gelu", functional.gelu),
        ("rough_gelu_tanh", lambda x: functional.gelu(x, approximate="tanh")),
        ("rough_silu", functional.silu),
    ],
)
def test_rough_activations_are_within_a_tenth_of_a_bfloat16_step_at_one(host_target, op, true):
    values = np.float32([*np.linspace(-12, 12, 4001), -100, 100, -1e30, 1e30, np.nan])
    expected = true(torch.from_numpy(values).double()).numpy()
    actual = elementwise(op, "float32", values, host_target)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=2.5e-4)
